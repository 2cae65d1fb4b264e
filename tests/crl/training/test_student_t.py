import numpy as np
import pytest
import torch
from scipy import stats

from crl.training.student_t import negative_log_likelihood


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_it_is_scipys_density_up_to_a_constant(array):
    errors, scales = np.array([0, 0.5, -3, 40]), np.array([1, 0.1, 2, 5])
    for variance, scale in ((array(scales**2), scales), (None, 1)):
        expected = stats.t.logpdf(0, 7) - stats.t.logpdf(errors, 7, scale=scale)
        np.testing.assert_allclose(negative_log_likelihood(array(errors**2), 7, variance), expected)
