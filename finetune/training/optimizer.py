"""AdamW with unscaling and clipping, over one flat tensor, with no host synchronisation.

The parameters and their gradients are views of two flat tensors. A reduction across processes, a gradient norm, an
average of weights or a checkpoint is then one operation, and CUDA graphs find the same addresses in every fold.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from finetune.config.training import Perturbation
from finetune.fast.paths import try_path
from finetune.runtime.device import Compute
from finetune.training.trainable import ParameterGroup

BETAS, EPSILON = (0.9, 0.999), 1e-8
BLOCK = 2048  # Every group starts at a multiple of this, so that a block of the fused kernel has one rate.
_ALIGN = 64  # Matrix kernels want aligned addresses.
_GROWTH_INTERVAL = 2000


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Optimizer:
    def __init__(self, groups: list[ParameterGroup], clip_norm: float | None, compute: Compute) -> None:
        self.groups, self.clip_norm = groups, clip_norm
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
        self.reset()

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds."""
        names = ("weights", "mean", "square", "updates", "loss_scale", "_streak")
        return {name.lstrip("_"): getattr(self, name) for name in names}

    def reset(self) -> None:
        for each in (self.sums, self.mean, self.square, self.updates, self._streak):
            each.zero_()
        self.loss_scale.fill_(2.0**16 if self._scaled else 1.0)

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

        def fused(optimizer: Optimizer, rate: float, divisor: Tensor, skip: Tensor) -> None:
            from finetune.fast.adamw import fused_update

            fused_update(optimizer, rate, divisor, skip)

        return try_path(
            "the fused optimizer", self, "update", fused, lambda: sample_steps(self.update, compute), torch.float32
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


def sample_steps(update: Callable[[Optimizer, float, Tensor, Tensor], None], compute: Compute) -> list[Tensor]:
    """The state of a small optimizer after some clipped steps and a skipped one."""
    generator = torch.Generator(compute.device).manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(3000, generator=generator, device=compute.device)) for _ in range(2)]
    groups = [ParameterGroup(0.5, 0.2, parameters[:1]), ParameterGroup(0.1, 0.0, parameters[1:])]
    optimizer = Optimizer(groups, 30.0, compute)
    optimizer.update = update
    for size in (1.0, torch.inf, 0.1, 2.0):
        optimizer.gradient += torch.randn(len(optimizer.gradient), generator=generator, device=compute.device) * size
        optimizer.step(0.7)
    return [optimizer.weights, optimizer.mean, optimizer.square, optimizer.gradient]


@contextmanager
def swapped(weights: Tensor, other: Tensor | None) -> Iterator[None]:
    """Hold `other` in `weights`, then put back exactly what was there. With None, nothing changes."""
    if other is None:
        yield
        return
    before = weights.clone()
    weights.copy_(other)
    try:
        yield
    finally:
        weights.copy_(before)


def update_average(average: Tensor, weights: Tensor, decay: float, step: int) -> None:
    # Early on the average is kept short, or a short run would end near its starting weights.
    average.lerp_(weights, 1 - min(decay, (1 + step) / (10 + step)))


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
