"""Filters, conversions and a stencil in three dimensions."""

import numpy as np

import tensorsched as ts
from benchmarks.pipelines.catalog import clamp, clamped, pipeline

GAUSSIAN = np.float32([0.0366, 0.1113, 0.2167, 0.2708, 0.2167, 0.1113, 0.0366])


def gray_of(rgb):
    return ts.compute(
        rgb.shape[1:],
        lambda y, x: 0.299 * rgb[0, y, x] + 0.587 * rgb[1, y, x] + 0.114 * rgb[2, y, x],
        name="gray",
    )


@pipeline()
def blur(h, w):
    image, weights, k = ts.placeholder((h, w)), ts.constant(GAUSSIAN), ts.reduce_axis(7)
    across = ts.compute(
        (h, w), lambda y, x: ts.sum(weights[k] * clamped(image)(y, x + k - 3), axis=k)
    )
    return [image], ts.compute(
        (h, w), lambda y, x: ts.sum(weights[k] * clamped(across)(y + k - 3, x), axis=k)
    )


@pipeline()
def unsharp(h, w):
    rgb = ts.placeholder((3, h, w))
    gray, taps = gray_of(rgb), list(enumerate(GAUSSIAN.tolist(), -3))
    down = ts.compute((h, w), lambda y, x: sum(c * clamped(gray)(y + d, x) for d, c in taps))
    soft = ts.compute((h, w), lambda y, x: sum(c * clamped(down)(y, x + d) for d, c in taps))
    ratio = ts.compute((h, w), lambda y, x: (2 * gray[y, x] - soft[y, x]) / gray[y, x])
    return [rgb], ts.compute(rgb.shape, lambda c, y, x: ratio[y, x] * rgb[c, y, x])


@pipeline()
def harris(h, w):
    rgb = ts.placeholder((3, h, w))
    g, sobel = clamped(gray_of(rgb)), [(-1, 1 / 12), (0, 2 / 12), (1, 1 / 12)]
    ix = ts.compute(
        (h, w), lambda y, x: sum(c * (g(y + d, x + 1) - g(y + d, x - 1)) for d, c in sobel)
    )
    iy = ts.compute(
        (h, w), lambda y, x: sum(c * (g(y + 1, x + d) - g(y - 1, x + d)) for d, c in sobel)
    )

    def summed(a, b):
        product = clamped(ts.compute((h, w), lambda y, x: a[y, x] * b[y, x]))
        near = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1)]
        return ts.compute((h, w), lambda y, x: sum(product(y + i, x + j) for i, j in near))

    xx, yy, xy = summed(ix, ix), summed(iy, iy), summed(ix, iy)

    def response(y, x):
        trace = xx[y, x] + yy[y, x]
        return xx[y, x] * yy[y, x] - xy[y, x] * xy[y, x] - 0.04 * trace * trace

    return [rgb], ts.compute((h, w), response)


@pipeline()
def rgb_to_ycbcr(h, w):
    rgb = ts.placeholder((h, w, 3), "uint8")

    def pixel(y, x, c):
        r, g, b = (rgb[y, x, n].astype("int32") for n in range(3))
        luma = (77 * r + 150 * g + 29 * b + 128) >> 8
        blue = ((-43 * r - 85 * g + 128 * b + 128) >> 8) + 128
        red = ((128 * r - 107 * g - 21 * b + 128) >> 8) + 128
        return clamp(ts.where(c == 0, luma, ts.where(c == 1, blue, red)), 0, 255).astype("uint8")

    return [rgb], ts.compute(rgb.shape, pixel)


@pipeline()
def resize(h, w):
    """Bilinear, from 1536 by 2560 to 1080 by 1920."""
    rgb, height, width = ts.placeholder((h, w, 3), "uint8"), h * 45 // 64, w * 3 // 4

    def source(i, old, new):
        at = clamp((i.astype("float32") + 0.5) * (old / new) - 0.5, 0, old - 1)
        first = ts.minimum(at.astype("int32"), old - 2)
        return first, at - first.astype("float32")

    def pixel(y, x, c):
        (top, down), (left, right) = source(y, h, height), source(x, w, width)

        def row(n):
            a, b = (rgb[n, left + d, c].astype("float32") for d in (0, 1))
            return a + (b - a) * right

        return (row(top) + (row(top + 1) - row(top)) * down + 0.5).astype("uint8")

    return [rgb], ts.compute((height, width, 3), pixel)


@pipeline()
def opening(h, w):
    """An erosion and then a dilation, each by a square of 7."""
    image, k = ts.placeholder((h, w), "uint8"), ts.reduce_axis(7)

    def filtered(source, extreme):
        across = ts.compute((h, w), lambda y, x: extreme(clamped(source)(y, x + k - 3), axis=k))
        return ts.compute((h, w), lambda y, x: extreme(clamped(across)(y + k - 3, x), axis=k))

    return [image], filtered(filtered(image, ts.min), ts.max)


@pipeline((192, 256))
def heat(h, w):
    """Three steps of a seven-point stencil."""
    start = field = ts.placeholder((h // 2, h, w))

    def step(u):
        def cell(z, y, x):
            near = [(z + d, y, x) for d in (-1, 1)] + [(z, y + d, x) for d in (-1, 1)]
            near += [(z, y, x + d) for d in (-1, 1)]
            return 0.4 * u[z, y, x] + 0.1 * sum(clamped(u)(*each) for each in near)

        return ts.compute(u.shape, cell)

    for _ in range(3):
        field = step(field)
    return [start], field
