"""AdamW with unscaling and clipping, with no host synchronisation. It owns every copy of the trained weights.

The parameters and their gradients are views of two flat tensors. A reduction across processes, a gradient norm, an
average of weights or a checkpoint is then one operation, and CUDA graphs find the same addresses in every fold.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import log

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from finetune.config.training import Perturbation
from finetune.fast.paths import try_path
from finetune.runtime.device import Compute
from finetune.runtime.processes import Processes
from finetune.training.trainable import ParameterGroup

BETAS, EPSILON = (0.9, 0.999), 1e-8
BLOCK = 2048  # Every group starts at a multiple of this, so that a block of the fused kernel has one rate.
CONSTANTS = {"BETA1": BETAS[0], "BETA2": BETAS[1], "LOG1": log(BETAS[0]), "LOG2": log(BETAS[1])}
CONSTANTS |= {"EPSILON": EPSILON, "BLOCK": BLOCK}
_ALIGN = 64  # Matrix kernels want aligned addresses.
_GROWTH_INTERVAL = 2000


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Optimizer:
    def __init__(
        self, groups: list[ParameterGroup], clip_norm: float | None, compute: Compute, ema: float | None = None
    ) -> None:
        self.groups, self.clip_norm, self._ema = groups, clip_norm, ema
        self._scaled = compute.dtype == torch.float16
        self.spans: list[slice] = []
        places, end = [], 0
        for group in groups:
            start = end
            for parameter in group.parameters:
                places.append((parameter, slice(end, end + parameter.numel())))
                end += _round_up(parameter.numel(), _ALIGN)
            end = _round_up(end, BLOCK)
            self.spans.append(slice(start, end))

        # [blocks, 2]: each block's rate and weight decay.
        blocks = torch.tensor([(span.stop - span.start) // BLOCK for span in self.spans])
        settings = torch.tensor([(group.lr, group.weight_decay) for group in groups], dtype=torch.float32)
        self.block_settings = settings.repeat_interleave(blocks, 0).to(compute.device)

        self.size = end
        self.weights = torch.zeros(end, device=compute.device)
        for parameter, place in places:
            parameter.data = self.weights[place].view_as(parameter).copy_(parameter.data)
        # cuDNN would have an LSTM's weights in a buffer of its own. Copying so few in each pass costs nothing.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        # The loss rides behind the gradient, so that processes add up both at once.
        self.sums = torch.zeros(end + 1, device=compute.device)
        self.gradient, self.loss = self.sums[:end], self.sums[end]
        for parameter, place in places:
            parameter.grad = self.gradient[place].view_as(parameter)
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.updates, self.loss_scale, self._streak = (torch.zeros((), device=compute.device) for _ in range(3))
        self.update: Callable[[Optimizer, float, Tensor, Tensor], None] = plain_update
        self._first = self.weights.to("cpu", copy=True)
        self._average = torch.empty_like(self.weights) if ema else None
        self._best: Tensor | None = None
        self._places = places
        self.halves: Tensor | None = None
        self.restart()

    def keep_halves(self, dtype: torch.dtype) -> dict[torch.nn.Parameter, Tensor]:
        """Each parameter's copy in `dtype`. Every method here that changes the weights keeps these up to date."""
        self.halves = self.weights.to(dtype)
        return {each: self.halves[place].view_as(each).data for each, place in self._places}

    def round_halves(self) -> None:
        if self.halves is not None:
            self.halves.copy_(self.weights)

    def _hold(self, weights: Tensor) -> None:
        self.weights.copy_(weights)
        self.round_halves()

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        names = ("weights", "mean", "square", "updates", "loss_scale", "_streak", "_average", "_best")
        return {name.lstrip("_"): each for name in names if (each := getattr(self, name)) is not None}

    def restart(self) -> None:
        """Go back to the first weights, in the same tensors, with no history."""
        self._hold(self._first)
        for each in (self.sums, self.mean, self.square, self.updates, self._streak):
            each.zero_()
        self.loss_scale.fill_(2.0**16 if self._scaled else 1.0)

    def follow_main(self, processes: Processes, whole_state: bool = False) -> None:
        """Take up what was written into the first process's parameters or, from a checkpoint, into its `state`."""
        for tensor in self.state().values() if whole_state else [self.weights]:
            processes.copy_from_main(tensor)
        self.round_halves()
        if self._average is not None and not whole_state:
            self._average.copy_(self.weights)

    def add_loss(self, loss: Tensor) -> None:
        self.loss += loss.detach()

    def add_up(self, processes: Processes) -> None:
        processes.add_up(self.sums)

    def discard_gradient(self) -> None:
        self.sums.zero_()

    def update_average(self, step: int) -> None:
        if self._average is not None and self._ema:
            # Early on the average is kept short, or a short run would end near its starting weights.
            self._average.lerp_(self.weights, 1 - min(self._ema, (1 + step) / (10 + step)))

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Hold the moving average, if there is one, then put back exactly what was there."""
        if self._average is None:
            yield
            return
        before = self.weights.clone()
        self._hold(self._average)
        try:
            yield
        finally:
            self._hold(before)

    @contextmanager
    def perturbed(self, matrices: list[torch.nn.Parameter], settings: Perturbation) -> Iterator[None]:
        """Hold an adversary's weights, for a gradient that replaces the present one. The loss stays as it was."""
        weights, loss = self.weights.clone(), self.loss.clone()
        perturb(matrices, settings)
        self.round_halves()
        self.discard_gradient()
        yield
        self._hold(weights)
        self.loss.copy_(loss)

    def track_best(self, wanted: bool) -> None:
        self._best = torch.zeros_like(self.weights, device="cpu") if wanted else None

    def mark_best(self) -> None:
        if self._best is not None:
            self._best.copy_(self.weights)

    def settle(self, best: bool) -> bool:
        """Hold the weights to keep: the `best` if they are tracked, or any average. Returns whether it is the best."""
        kept = self._best if best and self._best is not None else self._average
        if kept is not None:
            self._hold(kept)
        return kept is not None and kept is self._best

    def step(self, rate: float) -> Tensor:
        """Unscale, clip, update at `rate` times each group's own, and zero the gradient.

        Returns the step's loss, or NaN if its gradient was not finite for another reason than fp16's range.
        """
        gradient = self.gradient
        # On a CPU, `vector_norm` loses digits over millions of values.
        norm = gradient.dot(gradient).sqrt() if gradient.is_cpu else torch.linalg.vector_norm(gradient)
        skip = ~norm.isfinite()
        # The norm is compared in unscaled units, or the clip would mean nothing.
        divisor = torch.maximum(self.loss_scale, norm / self.clip_norm) if self.clip_norm else self.loss_scale
        loss = self.loss.masked_fill(skip & (self.loss_scale <= 1), torch.nan)
        self.update(self, rate, divisor, skip)
        self.updates += ~skip
        self.loss.zero_()
        if self._scaled:
            self._streak.add_(1).masked_fill_(skip, 0)
            grow = self._streak >= _GROWTH_INTERVAL
            self.loss_scale.mul_(torch.where(skip, 0.5, 1.0 + grow))
            self._streak.masked_fill_(grow, 0)
        return loss

    def fuse(self, compute: Compute) -> bool:
        """Use the one-launch kernel, if it agrees with PyTorch's on a small problem."""
        if not compute.on_gpu or compute.fast == "off":
            return False

        return try_path(
            "the fused optimizer",
            self,
            "update",
            fused_update,
            lambda: sample_steps(self.update, compute, self.halves is not None),
            torch.float32,
        )


def plain_update(optimizer: Optimizer, rate: float, divisor: Tensor, skip: Tensor) -> None:
    found_inf = skip.float()
    for group, span in zip(optimizer.groups, optimizer.spans, strict=True):
        adamw(
            [optimizer.weights[span]],
            [optimizer.gradient[span]],
            [optimizer.mean[span]],
            [optimizer.square[span]],
            [],
            [optimizer.updates.clone()],
            fused=True,
            grad_scale=divisor,
            found_inf=found_inf,
            amsgrad=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            lr=group.lr * rate,
            weight_decay=group.weight_decay,
            eps=EPSILON,
            maximize=False,
        )
    optimizer.gradient.zero_()
    optimizer.round_halves()


def fused_update(optimizer: Optimizer, rate: float, divisor: Tensor, skip: Tensor) -> None:
    from finetune.fast import adamw as kernel  # Not every platform has Triton.

    state = (optimizer.weights, optimizer.gradient, optimizer.mean, optimizer.square)
    kernel.update(state, optimizer.block_settings, optimizer.updates, divisor, skip, rate, optimizer.halves, CONSTANTS)


def sample_steps(
    update: Callable[[Optimizer, float, Tensor, Tensor], None], compute: Compute, halves: bool = False
) -> list[Tensor]:
    """The state of a small optimizer after some clipped steps and a skipped one."""
    generator = torch.Generator(compute.device).manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(3000, generator=generator, device=compute.device)) for _ in range(2)]
    groups = [ParameterGroup(0.5, 0.2, parameters[:1]), ParameterGroup(0.1, 0.0, parameters[1:])]
    optimizer = Optimizer(groups, 30.0, compute)
    optimizer.update = update
    if halves:
        optimizer.keep_halves(compute.dtype)
    for size in (1.0, torch.inf, 0.1, 2.0):
        optimizer.gradient += torch.randn(len(optimizer.gradient), generator=generator, device=compute.device) * size
        optimizer.step(0.7)
    state = [optimizer.weights, optimizer.mean, optimizer.square, optimizer.gradient]
    if optimizer.halves is None:
        return state
    # The copy must be exactly the rounded weights, or a resumed run would start from other values.
    return [*state, (optimizer.halves == optimizer.weights.to(compute.dtype)).all()]


@torch.no_grad()
def perturb(matrices: list[torch.nn.Parameter], settings: Perturbation) -> None:
    """Move each matrix up its gradient by `rate` times its norm, and no weight by more than `bound` times its size."""
    gradients = [each.grad for each in matrices if each.grad is not None]
    sizes, slopes = torch.stack(torch._foreach_norm(matrices)), torch.stack(torch._foreach_norm(gradients))  # type: ignore[arg-type]
    scales = settings.rate * sizes / slopes
    for matrix, gradient, scale in zip(matrices, gradients, scales, strict=True):
        limit = matrix.abs() * settings.bound
        # A zero gradient, or one that overflowed fp16, moves nothing.
        matrix.add_((gradient * scale).nan_to_num_(0.0, 0.0, 0.0).clamp_(-limit, limit))
