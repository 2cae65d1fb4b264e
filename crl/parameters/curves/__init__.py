"""The model of measured curves: a hidden state is rolled out from the parameters, and read with noise.

`units` turns measurements into a `Batch`, `network` rolls it out, and `noise` weighs what is left over.
`evidence` joins those two into each recording's posterior. `training`, `assessment` and `model` build on it.
"""
