from marin.report.mixture import as_trained
from marin.scaling.mixtures.fitting import fit_swarm
from tests.scaling.mixtures.swarms import simulated


def test_the_page_has_the_weights_that_are_trained_on_and_names_what_was_dropped():
    shown = as_trained(fit_swarm(simulated()), {"code": 0.5, "junk": 0.1, "web": 0.4})

    assert shown.best.weights == {"code": 0.5, "junk": 0.1, "math": 0, "web": 0.4}
    assert "too little of math" in shown.notes[-1]
