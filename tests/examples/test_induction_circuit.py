import runpy

import pytest


@pytest.mark.slow
def test_it_finds_the_induction_circuit(root, tmp_path):
    main = runpy.run_path(root / "examples" / "induction_circuit.py")["main"]
    results = main(["--steps", "500", "-o", str(tmp_path / "circuit.png")])
    for circuit, figures in results.values():
        assert {(0, 5, 4), (1, 14, 5)} <= {(layer, query, key) for layer, _, query, key in circuit.tolist()}
        assert figures["accuracy with only the circuit"] > 0.8 > 0.3 > figures["accuracy without the circuit"]
    assert results["sparse"][1]["open edges in a prompt"] < 960 / 4
    assert (tmp_path / "circuit.png").stat().st_size > 10_000
