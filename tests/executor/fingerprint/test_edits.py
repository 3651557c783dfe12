"""Whatever changes what a function returns changes its key, and nothing else does."""

import pytest

from tests.executor.fingerprint.edits import key_and_result, sample, try_edit, written_in

SEED = 0


@pytest.mark.parametrize("edit", sample(SEED), ids=lambda edit: edit.name)
def test_an_edit_that_changes_the_result_changes_the_key_and_an_unrelated_one_does_not(tmp_path, edit):
    verdict, detail = try_edit(edit, tmp_path)
    if verdict == "refused":  # as the first release did
        assert "cannot be part of a key" in detail or "holds a _struct.Struct" in detail
    else:
        assert verdict == "fresh" or (verdict, edit.way) == ("no effect", "config")  # a step gets a sorted, plain copy


@pytest.mark.parametrize("edit", written_in("harmless.txt"), ids=lambda edit: edit.name.partition(":")[0])
def test_an_ordinary_project_keeps_the_key_of_the_first_release_through_a_harmless_edit(tmp_path, edit):
    before, after = (key_and_result(tmp_path / str(side), edit.files(side)) for side in (0, 1))
    assert before == after
    assert before[0] == edit.kind.rpartition(" ")[2]


def test_a_checkouts_browser_is_not_taken_for_the_users_code():
    """Otherwise a key could depend on whether the process had imported it."""
    from data_browser.views import overlay
    from marin.executor.fingerprint.modules import loaded_user_modules

    assert __name__ in loaded_user_modules()
    assert overlay.__name__ not in loaded_user_modules()
