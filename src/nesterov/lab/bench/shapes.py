"""The parameter shapes of well-known models."""

from typing import TypeAlias

Shapes: TypeAlias = list[tuple[int, ...]]


def transformer(width: int, layers: int, vocabulary: int = 50257, context: int = 1024) -> Shapes:
    block: Shapes = [(width,)] * 4
    for rows, columns in [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]:
        block += [(rows, columns), (rows,)]
    return [(vocabulary, width), (context, width), *block * layers, (width,), (width,)]


def resnet18() -> Shapes:
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width in (64, 128, 256, 512):
        convolutions += [(width, channels, 3, 3), *[(width, width, 3, 3)] * 3]
        if width != channels:
            convolutions.append((width, channels, 1, 1))
        channels = width
    with_norms: Shapes = [shape for weight in convolutions for shape in (weight, weight[:1], weight[:1])]
    return [*with_norms, (1000, 512), (1000,)]


def lora(matrices: int, width: int = 768, rank: int = 8) -> Shapes:
    return [(rank, width) if number % 2 else (width, rank) for number in range(matrices)]


def mlp(*widths: int) -> Shapes:
    layers = zip(widths[1:], widths, strict=False)
    return [shape for outputs, inputs in layers for shape in ((outputs, inputs), (outputs,))]


GPT2_SMALL = transformer(768, 12)
RESNET18 = resnet18()
