import torch

from tests.support.models import flat, relative_error
from umbel.kernels.bitmasks import AllowedTokens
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


def restricted_head_errors(kind, transform, beta, chunk_size, dtype=torch.float32, device="cpu"):
    """Return the errors of a head whose tokens each allow other ids, against softmaxes over only those ids."""
    generator = torch.Generator().manual_seed(0)
    sizes = (5, 8), (2500, 8), (5, 8), (2500, 8), (4, 5)
    hidden, weight, *taught, mix = (torch.randn(size, generator=generator).to(device, dtype) for size in sizes)
    inputs, targets = [hidden.requires_grad_(), weight.requires_grad_()], [7, 2047, 2499, 600, 7]
    sets = [[7], range(2500), [3, 2498, 2499], range(513, 1300, 3), [7, 8]]
    masks = [
        None if len(ids) == 2500 else sum(1 << n for n in ids).to_bytes(max(ids) // 8 + 1, "little") for ids in sets
    ]

    naive = []
    for row, (ids, target) in enumerate(zip(map(list, sets), targets, strict=True)):
        own, theirs = (transform(w[ids].double() @ h[row].double() * 1) for h, w in (inputs, taught))
        q, p = own.log_softmax(-1), theirs.log_softmax(-1)
        kl = (q.exp() * (q - p)).sum() if beta == 1 else (p.exp() * (p - q)).sum()
        naive.append(torch.stack([q[ids.index(target)], -(q.exp() * q).sum(), own.mean().detach(), kl]))
    head = kind(hidden, weight, None, transform, None, AllowedTokens.of(masks, 2500, torch.device(device)))
    ours = score_head(
        head, torch.tensor(targets, device=device), Head(*taught, None, transform), True, True, chunk_size, beta
    )

    def results(scores):
        return *scores, *torch.autograd.grad((scores * mix).sum(), inputs)

    actual = results(torch.stack([ours.logprobs, ours.entropy, ours.mean_logits, ours.divergence]))
    assert not actual[0][0] and not actual[-2][0].any(), "a forced token has probability 1 and no gradient"
    return [relative_error(flat([a]), flat([b])) for a, b in zip(actual, results(torch.stack(naive).T), strict=True)]
