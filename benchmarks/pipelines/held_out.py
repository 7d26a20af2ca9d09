"""Pipelines that were written after the rules, to show how those do on programs new to them."""

import numpy as np

import tensorsched as ts
from benchmarks.pipelines.catalog import clamp, clamped, mirrored, pipeline


@pipeline()
def median(h, w):
    """Of three by three pixels, in each plane of a 16-bit image."""
    image = ts.placeholder((3, h, w), "uint16")

    def middle(a, b, c):
        return ts.maximum(ts.minimum(ts.maximum(a, b), c), ts.minimum(a, b))

    def least(a, b, c):
        return ts.minimum(ts.minimum(a, b), c)

    def greatest(a, b, c):
        return ts.maximum(ts.maximum(a, b), c)

    def of_columns(pick):
        return ts.compute(
            image.shape, lambda c, y, x: pick(*(mirrored(image)(c, y + d, x) for d in (-1, 0, 1)))
        )

    pairs = [(least, greatest), (middle, middle), (greatest, least)]
    pairs = [(mirrored(of_columns(down)), across) for down, across in pairs]
    return [image], ts.compute(
        image.shape,
        lambda c, y, x: middle(
            *(pick(*(read(c, y, x + d) for d in (-1, 0, 1))) for read, pick in pairs)
        ),
    )


@pipeline()
def edges(h, w):
    """The first steps of Canny's detector: a blur, gradients, and thinning across each edge."""
    image, taps = ts.placeholder((h, w), "uint8"), list(enumerate([1, 4, 6, 4, 1], -2))
    across = ts.compute(
        (h, w), lambda y, x: sum(c * clamped(image)(y, x + d).astype("uint16") for d, c in taps)
    )
    soft = clamped(
        ts.compute(
            (h, w),
            lambda y, x: (sum(c * clamped(across)(y + d, x) for d, c in taps) >> 8).astype("int16"),
        )
    )
    gx = ts.compute((h, w), lambda y, x: abs(soft(y, x + 1) - soft(y, x - 1)))
    gy = ts.compute((h, w), lambda y, x: abs(soft(y + 1, x) - soft(y - 1, x)))
    strength = clamped(ts.compute((h, w), lambda y, x: gx[y, x] + gy[y, x]))

    def thinned(y, x):
        sideways = ts.maximum(strength(y, x - 1), strength(y, x + 1))
        upright = ts.maximum(strength(y - 1, x), strength(y + 1, x))
        rival = ts.where(gx[y, x] > gy[y, x], sideways, upright)
        return ts.where(strength(y, x) >= rival, ts.minimum(strength(y, x), 255), 0).astype("uint8")

    return [image], ts.compute((h, w), thinned)


@pipeline()
def guided_filter(h, w, radius=4):
    guide, image, k = ts.placeholder((h, w)), ts.placeholder((h, w)), ts.reduce_axis(2 * radius + 1)

    def mean(body):
        source = clamped(ts.compute((h, w), body))
        rows = clamped(ts.compute((h, w), lambda y, x: ts.sum(source(y + k - radius, x), axis=k)))
        return ts.compute(
            (h, w), lambda y, x: ts.sum(rows(y, x + k - radius), axis=k) * (2 * radius + 1) ** -2
        )

    g, p = mean(lambda *i: guide[i]), mean(lambda *i: image[i])
    gg, gp = mean(lambda *i: guide[i] * guide[i]), mean(lambda *i: guide[i] * image[i])
    slope = ts.compute((h, w), lambda *i: (gp[i] - g[i] * p[i]) / (gg[i] - g[i] * g[i] + 0.01))
    a, b = mean(lambda *i: slope[i]), mean(lambda *i: p[i] - slope[i] * g[i])
    return [guide, image], ts.compute((h, w), lambda *i: a[i] * guide[i] + b[i])


@pipeline()
def yuv420_to_rgba(h, w):
    luma, chroma = ts.placeholder((h, w), "uint8"), ts.placeholder((h // 2, w // 2, 2), "uint8")

    def pixel(y, x, c):
        u, v = (chroma[y // 2, x // 2, n].astype("int32") - 128 for n in (0, 1))
        offset = ts.where(c == 0, 409 * v, ts.where(c == 1, -100 * u - 208 * v, 516 * u))
        value = clamp((298 * (luma[y, x].astype("int32") - 16) + offset + 128) >> 8, 0, 255)
        return ts.where(c == 3, 255, value).astype("uint8")

    return [luma, chroma], ts.compute((h, w, 4), pixel)


@pipeline()
def lanczos(h, w):
    """Shrinks interleaved RGB to a third, with twelve taps along each axis."""
    rgb, k, distance = (
        ts.placeholder((h, w, 3), "uint8"),
        ts.reduce_axis(12),
        np.arange(-5.5, 6) / 3,
    )
    window = np.sinc(distance) * np.sinc(distance / 2)
    weights = ts.constant(np.float32(window / window.sum()))
    rows = ts.compute(
        (h // 3, w, 3),
        lambda y, x, c: ts.sum(
            weights[k] * clamped(rgb)(3 * y + k - 4, x, c).astype("float32"), axis=k
        ),
    )

    def pixel(y, x, c):
        total = ts.sum(weights[k] * clamped(rows)(y, 3 * x + k - 4, c), axis=k)
        return clamp(total + 0.5, 0, 255).astype("uint8")

    return [rgb], ts.compute((h // 3, w // 3, 3), pixel)


@pipeline()
def undistort(h, w):
    """Corrects a lens's barrel distortion by bilinear interpolation, and then sharpens."""
    image = ts.placeholder((h, w))

    def sample(y, x):
        v, u = y.astype("float32") - h / 2, x.astype("float32") - w / 2
        zoom = 1 - (u * u + v * v) * (0.2 / (h * h + w * w))
        v, u = clamp(v * zoom + h / 2, 0, h - 2), clamp(u * zoom + w / 2, 0, w - 2)
        top, left = v.astype("int32"), u.astype("int32")

        def row(n):
            return image[n, left] + (image[n, left + 1] - image[n, left]) * (u - ts.floor(u))

        return row(top) + (row(top + 1) - row(top)) * (v - ts.floor(v))

    flat = clamped(ts.compute((h, w), sample))
    return [image], ts.compute(
        (h, w),
        lambda y, x: 2 * flat(y, x) - 0.25 * sum(flat(y + d, x) + flat(y, x + d) for d in (-1, 1)),
    )
