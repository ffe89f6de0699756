"""Modules that turn their dropout on and off in many ways. In training, each drops once at 0.3."""

import functools

import torch
import torch.nn.functional as F
from torch import nn


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.p, self.rates, self.linear = 0.3, {True: 0.3, False: 0.0}, nn.Linear(8, 8)
        self.thin_out, self.drops = nn.Dropout(0.3), nn.ModuleList([nn.Dropout(0.3)])


def attend(x, p):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=p)


def thinned(x, is_on):
    return F.dropout(x, 0.3) if is_on else x


class TakesTheFlag(nn.Module):
    def forward(self, x, is_on=False, **options):
        return F.dropout(x, 0.3, is_on or options.get("really", False))


class TakesTheRate(nn.Module):
    def forward(self, x, rate):
        return attend(x, rate)


class GuardsAChild(Base):
    def forward(self, x):
        if self.training:
            x = self.thin_out(x)
        return x


class GuardsAnEntry(Base):
    def forward(self, x):
        return self.drops[0](x) if self.training else x


class GuardsALoop(Base):
    def forward(self, x):
        if self.training:
            for each in self.drops:
                x = each(x)
        return x


class GuardsAMethod(Base):
    def forward(self, x):
        return self.regularise(x) if getattr(self, "training", False) else x

    def regularise(self, x):
        return self.thin_out(x)


class RepeatsItsCode(Base):
    def forward(self, x):
        if not self.training:
            return x + self.linear(x)
        return x + self.thin_out(self.linear(x))


class CallsAttentionTwoWays(Base):
    def forward(self, x):
        if self.training:
            out = F.scaled_dot_product_attention(x, x, x, dropout_p=self.p)
        else:
            out = F.scaled_dot_product_attention(x, x, x)
        return out


class FlagToAMethod(Base):
    def forward(self, x):
        return self.inner(x, self.training)

    def inner(self, x, flag):
        return F.dropout(x, self.p, flag)


class FlagToAHelper(Base):
    def forward(self, x):
        return thinned(x, is_on=self.training)


class FlagToAPartial(Base):
    def forward(self, x):
        return functools.partial(thinned, is_on=self.training)(x)


class FlagToAChild(Base):
    def __init__(self):
        super().__init__()
        self.child = TakesTheFlag()

    def forward(self, x):
        return self.child(x, self.training)


class FlagAmongOptions(FlagToAChild):
    def forward(self, x):
        return self.child(x, really=self.training)


class RateToAMethod(Base):
    def forward(self, x):
        return self.inner(x, self.p if self.training else 0.0)

    def inner(self, x, rate):
        return attend(x, rate)


class RateToAChild(Base):
    def __init__(self):
        super().__init__()
        self.children_ = nn.ModuleList([TakesTheRate()])

    def forward(self, x):
        for _, child in enumerate(self.children_):
            x = child(x, 0.0 if not self.training else self.p)
        return x


class AnnotatedRate(Base):
    def forward(self, x):
        p: float = self.p if self.training else 0.0
        return F.scaled_dot_product_attention(x, x, x, None, p)


class ConvertedRate(Base):
    def forward(self, x):
        p = float(self.p) if self.training else 0.0
        return attend(x, p)


class MultipliedRate(Base):
    def forward(self, x):
        return attend(x, self.p * self.training)


class RateAmongOptions(Base):
    def forward(self, x):
        options = {"is_causal": True, "dropout_p": self.p if self.training else 0.0}
        return F.scaled_dot_product_attention(x, x, x, **options)


class RateAddedToOptions(Base):
    def forward(self, x):
        options = dict(is_causal=True)  # noqa: C408  (a form that models use)
        if self.training:
            options["dropout_p"] = self.p
        return F.scaled_dot_product_attention(x, x, x, **options)


class RateFromATable(Base):
    def forward(self, x):
        return attend(x, self.rates[self.training])


class RateInAProperty(Base):
    @property
    def rate(self):
        return self.p if self.training else 0.0

    def forward(self, x):
        return attend(x, self.rate)


class RateFromAMethod(Base):
    def rate(self):
        if self.training:
            return self.p
        return 0.0

    def forward(self, x):
        return attend(x, self.rate())


class RateSetByTrain(Base):
    def train(self, mode=True):
        self.p = 0.3 if mode else 0.0
        return super().train(mode)

    def forward(self, x):
        return attend(x, self.p)


class FlagSetByTrain(Base):
    def train(self, mode=True):
        self.is_on = mode
        return super().train(mode)

    def forward(self, x):
        return thinned(x, self.is_on)


class ChildsRateSetByTrain(Base):
    def train(self, mode=True):
        self.thin_out.p = 0.3 * mode
        return super().train(mode)

    def forward(self, x):
        return self.thin_out(x)


class ReturnsEarlyInside(Base):
    def forward(self, x):
        if x.dim():  # noqa: SIM102  (a form that models use)
            if not self.training:
                return x
        return F.dropout(x, self.p)


class LeavesALoop(Base):
    def forward(self, x):
        for each in self.drops:
            if not self.training:
                continue
            x = each(x)
        return x


class RateFromASchedule(Base):
    def scheduled(self):
        return round(self.p, 2)

    def forward(self, x):
        p = 0.0
        if self.training:
            p = self.scheduled()
        return F.dropout(x, p)


class RateFromAnInnerFunction(Base):
    def forward(self, x):
        def rate():
            return round(self.p if self.training else 0.0, 2)

        return attend(x, rate())


class OptionsOrNone(Base):
    def forward(self, x):
        options = {"dropout_p": self.p} if self.training else {}
        return F.scaled_dot_product_attention(x, x, x, **options)


TURNED_ON = [
    *(ReturnsEarlyInside, LeavesALoop, RateFromASchedule, RateFromAnInnerFunction, OptionsOrNone),
    *(GuardsAChild, GuardsAnEntry, GuardsALoop, GuardsAMethod, RepeatsItsCode, CallsAttentionTwoWays),
    *(FlagToAMethod, FlagToAHelper, FlagToAPartial, FlagToAChild, FlagAmongOptions),
    *(RateToAMethod, RateToAChild, AnnotatedRate, ConvertedRate, MultipliedRate, RateAmongOptions, RateAddedToOptions),
    *(RateFromATable, RateInAProperty, RateFromAMethod, RateSetByTrain, FlagSetByTrain, ChildsRateSetByTrain),
]


class DropsAndDoesMore(Base):
    def forward(self, x):
        if self.training:
            x = self.thin_out(self.linear(x))
        return x


class HasAHeadForTraining(Base):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3))

    def forward(self, x):
        return self.head(x) if self.training else x


class MasksByHand(Base):
    def forward(self, x):
        if self.training:
            keep = torch.rand_like(x) > self.p
            x = x * keep
        return self.linear(x)


class MasksByHandAtARate(Base):
    def forward(self, x):
        p = self.p if self.training else 0.0
        return self.linear(x * (torch.rand_like(x) >= p))


def noisy_and_thinned(x, is_on):
    return F.dropout(x + torch.randn_like(x) if is_on else x, 0.3, is_on)


class FlagServesTwoThings(Base):
    def forward(self, x):
        return noisy_and_thinned(x, self.training)


class FlagToUnknownCode(Base):
    def __init__(self):
        super().__init__()
        self.function = thinned

    def forward(self, x):
        return self.function(x, self.training)


def rate_of(module):
    return module.p if module.training else 0.0


class HandsItselfOver(Base):
    def forward(self, x):
        return attend(x, rate_of(self))


class Processor:
    def __call__(self, module, x):
        return F.dropout(x, 0.3, module.training)


class HasAProcessor(Base):
    def __init__(self):
        super().__init__()
        self.processor = Processor()

    def forward(self, x):
        return self.processor(self, x)


class MergesInEvaluation(Base):
    """As loralib's layers do."""

    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        if not self.merged:
            x = x + self.linear(self.thin_out(x))
        return x


class SwapsAChild(Base):
    def train(self, mode=True):
        self.thin_out = nn.Dropout(0.3) if mode else nn.Identity()
        return super().train(mode)

    def forward(self, x):
        return self.thin_out(x)


def with_dropout(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        return F.dropout(forward(self, x), 0.3, self.training)

    return wrapper


class DropsInADecorator(Base):
    @with_dropout
    def forward(self, x):
        return x


def _typed_in():
    scope = {"Base": Base}
    exec("class Typed(Base):\n def forward(self, x): return self.thin_out(x) if self.training else x", scope)
    return scope["Typed"]()


def _traced_in_evaluation():
    return torch.fx.symbolic_trace(FlagToAMethod().eval())


class Matches(Base):
    def forward(self, x):
        match self.training:
            case True:
                return self.thin_out(x)
        return x


class CountsTurnsByTheFlag(Base):
    def forward(self, x):
        for _ in range(2 if self.training else 0):
            x = self.thin_out(x)
        return x


class MakesAModuleAsItRuns(Base):
    def forward(self, x):
        return nn.Dropout(self.p)(x) if self.training else x


class SetsTwoThingsAtOnce(Base):
    def forward(self, x):
        p, is_causal = (self.p, True) if self.training else (0.0, False)
        return F.scaled_dot_product_attention(x, x, x, None, p, is_causal)


class DropsInAHook(Base):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(lambda module, inputs, out: F.dropout(out, 0.3, module.training))

    def forward(self, x):
        return x


def _with_a_wrapped_forward():
    module = FlagToAMethod()
    module.forward = torch.no_grad()(module.forward)
    return module


TOLD_OF = [
    *(Matches, CountsTurnsByTheFlag, MakesAModuleAsItRuns, SetsTwoThingsAtOnce, DropsInAHook, _with_a_wrapped_forward),
    *(DropsAndDoesMore, HasAHeadForTraining, MasksByHand, MasksByHandAtARate, FlagServesTwoThings, FlagToUnknownCode),
    *(HandsItselfOver, HasAProcessor, MergesInEvaluation, SwapsAChild, DropsInADecorator),
    *(_typed_in, _traced_in_evaluation),
]


class AddsNoise(Base):
    def forward(self, x):
        if self.training:
            x = x + torch.randn_like(x)
        return self.thin_out(x)


class DropsLayers(Base):
    def forward(self, x):
        for layer in self.drops:
            is_skipped = self.training and torch.rand([]) < 1.0
            if not is_skipped:
                x = layer(x)
        return x


class NormalisesByHand(Base):
    def forward(self, x):
        return self.thin_out(F.batch_norm(x, torch.zeros(4), torch.ones(4), training=self.training))


class HasAnUnusedHead(HasAHeadForTraining):
    uses_head = False

    def forward(self, x):
        x = self.thin_out(x)
        return self.head(x) if self.training and self.uses_head else x


class ReturnsMoreInTraining(Base):
    def forward(self, x):
        x = self.thin_out(x)
        return (x, x.sum()) if self.training else x


# In evaluation, each of these is one dropout of its input, or nearly so.
OTHER_USES = [AddsNoise, DropsLayers, NormalisesByHand, HasAnUnusedHead, ReturnsMoreInTraining]
