"""Dropout on torch tensors, with autograd. See docs/interface.md for the arguments that all functions share."""

import sys as _sys

from maskless._core.warning import MasklessWarning
from maskless.torch._branches import drop_branch
from maskless.torch._family import alpha_dropout, drop_path, dropout1d, dropout2d, dropout3d, feature_alpha_dropout
from maskless.torch._functional import apply_mask, bias_act_dropout, bias_dropout_add, dropout, keep_mask
from maskless.torch._install import install, uninstall
from maskless.torch._keyed.block import keyed
from maskless.torch._keyed.checking import KeyedReport, check_keyed
from maskless.torch._modules import (
    AlphaDropout,
    Dropout,
    Dropout1d,
    Dropout2d,
    Dropout3d,
    DropPath,
    FeatureAlphaDropout,
)
from maskless.torch._norms import dropout_add_layer_norm, dropout_add_rms_norm
from maskless.torch._patch.model import patch, unpatch
from maskless.torch._patch.report import PatchReport
from maskless.torch._sampling.block import monte_carlo
from maskless.torch._sampling.outputs import sample_outputs
from maskless.torch._sampling.pool import sample_batches
from maskless.torch._sampling.summaries import (
    mutual_information,
    predictive_entropy,
    predictive_mean,
    predictive_spread,
)
from maskless.torch._sites.audit import Audit, AuditSite, audit
from maskless.torch._stored.names import publish as _publish
from maskless.torch._transformer import (
    dropout_linear,
    scaled_dot_product_attention,
    softmax_dropout,
)

__all__ = [
    "AlphaDropout",
    "Audit",
    "AuditSite",
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "FeatureAlphaDropout",
    "KeyedReport",
    "MasklessWarning",
    "PatchReport",
    "alpha_dropout",
    "apply_mask",
    "audit",
    "bias_act_dropout",
    "bias_dropout_add",
    "check_keyed",
    "drop_branch",
    "drop_path",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "dropout_add_layer_norm",
    "dropout_add_rms_norm",
    "dropout_linear",
    "feature_alpha_dropout",
    "install",
    "keep_mask",
    "keyed",
    "monte_carlo",
    "mutual_information",
    "patch",
    "predictive_entropy",
    "predictive_mean",
    "predictive_spread",
    "sample_batches",
    "sample_outputs",
    "scaled_dot_product_attention",
    "softmax_dropout",
    "uninstall",
    "unpatch",
]

_publish(_sys.modules[__name__])
