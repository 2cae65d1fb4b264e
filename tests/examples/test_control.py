import runpy

import pytest


@pytest.mark.slow
def test_the_world_model_holds_pendulums_that_a_pooled_model_cannot(root):
    main = runpy.run_path(root / "examples" / "control.py")["main"]
    table = main(["--episodes", "100", "--systems", "10", "--steps", "150"]).set_index("model")
    assert table.loc["pooled MLP", "return"] < 1.5 * table.loc["true model", "return"]
    assert table.loc["ParameterVAE", "share of the way"] > 0.9
