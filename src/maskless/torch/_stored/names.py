"""Gives pickles the names that they hold."""

import sys
from types import ModuleType

from maskless.torch._stored import models, operators  # noqa: F401  (importing it registers the operators)

# Pickles from earlier releases name a function by the module that defined it then.
_EARLIER_HOMES = {
    "_audit _sites.audit": "audit",
    "_branches": "drop_branch",
    "_family": "alpha_dropout drop_path dropout1d dropout2d dropout3d feature_alpha_dropout",
    "_functional": "apply_mask bias_act_dropout bias_dropout_add dropout keep_mask",
    "_install": "install uninstall",
    "_keyed _keyed.block _keyed.checking": "keyed check_keyed",
    "_monte_carlo _sampling.block _sampling.outputs": "monte_carlo sample_outputs",
    "_norms _transformer": "dropout_add_layer_norm dropout_add_rms_norm",
    "_patch _patch.model": "patch unpatch",
    "_sampling.summaries": "mutual_information predictive_entropy predictive_mean predictive_spread",
    "_transformer": "dropout_linear scaled_dot_product_attention softmax_dropout",
}


def publish(package: ModuleType) -> None:
    """Makes all that a new pickle can hold a member of the public package, and keeps the earlier places working."""
    for member in (*(vars(package)[name] for name in package.__all__), models._restore_patched, models._PatchedForward):
        member.__module__, vars(package)[member.__name__] = package.__name__, member
    for homes, names in _EARLIER_HOMES.items():
        for home in homes.split():
            module = sys.modules.setdefault(f"{package.__name__}.{home}", package)
            vars(module).update({name: vars(package)[name] for name in names.split()})
