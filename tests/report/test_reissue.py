from marin.posttrain import Rollout
from marin.report.reissue import reissued
from marin.report.stage_page import stage_page
from marin.train.records.history import Metric, Run


def test_rollouts_are_quoted_only_on_request():
    stage = {"name": "rl", "language_loss": 3.25, "language_cost": None}
    for key in ("accuracy", "sampled_accuracy"):
        stage |= {key: 0.5, f"{key}_se": None, f"{key}_gain": None}
    run = Run(1, 1, 6, 1, 8, metrics=[Metric(1, 8, 1.0, 1.0, None, None, 0.1, {"reward": 1.0})])
    rollout = Rollout(1, "a.jsonl, line 1", "private prompt", "</section> private answer", 2, True, 1.0, 0.0)
    page = stage_page(
        {"title": "t", "problems": 2, "stages": [stage], "notes": []}, [("rl", "rl", run)], {"rl": [rollout]}
    )
    assert reissued(page, home="index.html", quotes=True, public=True).count("private") == 2
    withheld = reissued(page, home="index.html", quotes=False, public=True)
    assert "private" not in withheld
    assert "3.250" in withheld


def test_an_old_report_gets_the_dark_style_and_a_public_one_hides_credentials():
    page = "<style>body { background: #fff; }</style><main><tr><th>objective.hf_token</th><td>hunter22</td></tr></main>"
    assert "hunter22" in reissued(page, home="./", quotes=True, public=False)
    public = reissued(page, home="./", quotes=True, public=True)
    assert "hunter22" not in public
    assert "prefers-color-scheme: dark" in public
