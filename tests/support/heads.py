import torch

from tests.support.models import flat, relative_error
from umbel.losses.head import Head, score_head


def head_errors(
    kind, transform, teacher_transform, outputs, chunk_size, dtype=torch.float32, device="cpu", barred=None
):
    """Return the errors of the first five scores and of the gradients of `outputs`, against full float64 logits."""
    generator = torch.Generator().manual_seed(0)
    sizes = (6, 8), (2500, 8), (2500,), (6, 8), (2500, 8), (5, 6)
    hidden, weight, bias, *taught, mix = (torch.randn(size, generator=generator).to(device, dtype) for size in sizes)
    inputs = [each.requires_grad_() for each in (hidden, weight, bias)]
    targets = torch.tensor([0, 2499, 511, 512, 2047, 2048], device=device)
    targets = targets if barred is None else targets.masked_fill(targets == barred, 7)
    kept = torch.tensor([number for number in range(2500) if number != barred], device=device)
    columns = torch.searchsorted(kept, targets)

    def logits(products, transform):
        products = products[:, kept] * transform.scale
        cap = transform.softcap
        return (products if cap is None else (products / cap).tanh() * cap) / transform.temperature

    own = logits(hidden.double() @ weight.double().T + bias.double(), transform)
    logprobs = own.log_softmax(-1)
    naive = [logprobs[range(6), columns], -(logprobs.exp() * logprobs).sum(-1), own.mean(-1).detach()]
    teacher = teacher_transform and Head(*taught, None, teacher_transform, barred)
    if teacher:
        theirs = logits(taught[0].double() @ taught[1].double().T, teacher_transform).log_softmax(-1)
        naive += [theirs[range(6), columns], (logprobs.exp() * (logprobs - theirs)).sum(-1)]

    def results(scores):
        loss = sum((scores[number] * mix[number]).sum() for number in outputs)
        return *scores[: len(naive)], *torch.autograd.grad(loss, inputs)

    ours = score_head(kind(hidden, weight, bias, transform, barred), targets, teacher, True, True, chunk_size)
    return [relative_error(flat([a]), flat([b])) for a, b in zip(results(ours), results(naive), strict=True)]
