"""Pipelines of many stages, with pyramids, grids and tables."""

import numpy as np

import tensorsched as ts
from benchmarks.pipelines.catalog import clamp, clamped, pipeline
from benchmarks.pipelines.filters import gray_of


def halved(image):
    """The next level of a Gaussian pyramid, along the last two axes."""
    *planes, h, w = image.shape
    taps = [(-1, 0.125), (0, 0.375), (1, 0.375), (2, 0.125)]
    rows = ts.compute(
        (*planes, (h + 1) // 2, w),
        lambda *i: sum(c * clamped(image)(*i[:-2], 2 * i[-2] + d, i[-1]) for d, c in taps),
    )
    return ts.compute(
        (*planes, (h + 1) // 2, (w + 1) // 2),
        lambda *i: sum(c * clamped(rows)(*i[:-1], 2 * i[-1] + d) for d, c in taps),
    )


def doubled(image, h, w):
    """Bilinear upsampling of the last two axes to `h` by `w`."""

    def between(read, i):
        share = (i % 2).astype("float32") * -0.5 + 0.75
        first, second = read((i + 1) // 2 - 1), read((i + 1) // 2)
        return first + (second - first) * share

    wide = ts.compute(
        (*image.shape[:-1], w), lambda *i: between(lambda x: clamped(image)(*i[:-1], x), i[-1])
    )
    return ts.compute(
        (*image.shape[:-2], h, w),
        lambda *i: between(lambda y: clamped(wide)(*i[:-2], y, i[-1]), i[-2]),
    )


def pyramid(image, levels):
    found = [image]
    while len(found) < levels:
        found.append(halved(found[-1]))
    return found


def band(levels, n):
    """Level `n` of the Laplacian pyramid that goes with the Gaussian one."""
    if n == len(levels) - 1:
        return levels[n]
    coarse = doubled(levels[n + 1], *levels[n].shape[-2:])
    return ts.compute(coarse.shape, lambda *i: levels[n][i] - coarse[i])


def collapsed(bands):
    if len(bands) == 1:
        return bands[0]
    coarse = doubled(collapsed(bands[1:]), *bands[0].shape[-2:])
    return ts.compute(coarse.shape, lambda *i: coarse[i] + bands[0][i])


@pipeline()
def pyramid_blend(h, w, depth=5):
    first, second, mask = (ts.placeholder((h, w)) for _ in range(3))
    a, b, shares = (pyramid(each, depth) for each in (first, second, mask))

    def mixed(p, q, share):
        return ts.compute(p.shape, lambda *i: p[i] + (q[i] - p[i]) * share[i])

    bands = [mixed(band(a, n), band(b, n), shares[n]) for n in range(depth)]
    return [first, second, mask], collapsed(bands)


@pipeline()
def local_laplacian(h, w, depth=6, tones=8):
    image, last = ts.placeholder((3, h, w), "uint16"), tones - 1
    rgb = ts.compute(image.shape, lambda *i: image[i].astype("float32") * (1 / 65535))
    gray, distance = gray_of(rgb), np.arange(-256 * last, 256 * last + 1) / 256
    remap = ts.constant(np.float32(distance * np.exp(-(distance**2) / 2) / last))

    def remapped(k, y, x):
        entry = clamp((gray[y, x] * (256 * last)).astype("int32"), 0, 256 * last)
        return gray[y, x] + remap[entry + (256 * (last - k)).astype("int32")]

    stack, guides = pyramid(ts.compute((tones, h, w), remapped), depth), pyramid(gray, depth)

    def chosen(details, guide):
        def pixel(y, x):
            level = guide[y, x] * last
            k = clamp(level.astype("int32"), 0, last - 1)
            low, high = details[k, y, x], details[k + 1, y, x]
            return low + (high - low) * (level - k.astype("float32"))

        return ts.compute(guide.shape, pixel)

    new = collapsed([chosen(band(stack, n), guides[n]) for n in range(depth)])

    def pixel(c, y, x):
        value = new[y, x] * (rgb[c, y, x] + 0.01) / (gray[y, x] + 0.01)
        return (clamp(value, 0, 1) * 65535).astype("uint16")

    return [image], ts.compute(image.shape, pixel)


@pipeline()
def bilateral_grid(h, w, cell=8, bins=10):
    """The grid has a margin of two cells on every side, so its blurs need no borders."""
    image, rows, columns = ts.placeholder((h, w)), (h - 1) // cell + 6, (w - 1) // cell + 6

    def splat(y, x, i, j, c):
        at = (y - 2) * cell + i - cell // 2, (x - 2) * cell + j - cell // 2
        value = clamp(clamped(image)(*at), 0, 1)
        z = clamp((value * bins + 0.5).astype("int32"), 0, bins) + 2
        return (c, z, y, x), ts.where(c == 0, value, 1)

    empty = ts.compute((2, bins + 6, rows, columns), lambda *i: np.float32(0))
    grid = ts.update(empty, (rows, columns, cell, cell, 2), splat, combine="add")

    def blurred(source, axis):
        def at(i, d):
            return source[(*i[:axis], i[axis] + d, *i[axis + 1 :])]

        shape = [n - 4 * (each == axis) for each, n in enumerate(source.shape)]
        return ts.compute(
            shape, lambda *i: sum(c * at(i, d) for d, c in enumerate([1, 4, 6, 4, 1]))
        )

    smooth = blurred(blurred(blurred(grid, 1), 3), 2)

    def sliced(y, x):
        level = clamp(image[y, x], 0, 1) * bins
        z = clamp(level.astype("int32"), 0, bins)

        def mix(read, share):
            return read(0) + (read(1) - read(0)) * share

        def interpolated(c):
            def row(k, i):
                share = (x % cell).astype("float32") * (1 / cell)
                return mix(lambda j: smooth[c, z + k, y // cell + i, x // cell + j], share)

            def plane(k):
                return mix(lambda i: row(k, i), (y % cell).astype("float32") * (1 / cell))

            return mix(plane, level - z.astype("float32"))

        return interpolated(0) / interpolated(1)

    return [image], ts.compute((h, w), sliced)


@pipeline((768, 1280))
def non_local_means(h, w, patch=7, search=7):
    """The input is padded once, and each stage is as much larger as its consumers need."""
    image, p, s = ts.placeholder((3, h, w)), patch // 2, search // 2
    padded = ts.compute(
        (3, h + 2 * (p + s), w + 2 * (p + s)),
        lambda c, y, x: clamped(image)(c, y - p - s, x - p - s),
    )
    k, i, j = ts.reduce_axis(patch), ts.reduce_axis(search), ts.reduce_axis(search)

    def difference(u, v, y, x):
        return sum((padded[c, y + s, x + s] - padded[c, y + u, x + v]) ** 2 for c in range(3))

    d = ts.compute((search, search, h + 2 * p, w + 2 * p), difference)
    down = ts.compute(
        (search, search, h, w + 2 * p), lambda u, v, y, x: ts.sum(d[u, v, y + k, x], axis=k)
    )
    box = ts.compute(
        (search, search, h, w), lambda u, v, y, x: ts.sum(down[u, v, y, x + k], axis=k)
    )
    weight = ts.compute(box.shape, lambda *at: ts.exp(box[at] * (-1 / patch**2 / 0.12)))

    def term(c, y, x):
        value = ts.where(c == 3, 1, padded[ts.minimum(c, 2), y + p + i, x + p + j])
        return ts.sum(weight[i, j, y, x] * value, axis=[i, j])

    sums = ts.compute((4, h, w), term)
    return [image], ts.compute(
        image.shape, lambda c, y, x: clamp(sums[c, y, x] / sums[3, y, x], 0, 1)
    )


@pipeline()
def camera(h, w):
    """From a raw Bayer mosaic to interleaved RGB: hot pixels, demosaicing, colour and a curve."""
    sensor, half = ts.placeholder((h, w), "uint16"), (h // 2, w // 2)
    raw = clamped(ts.compute((h, w), lambda y, x: (sensor[y, x] >> 6).astype("int16")))

    def denoise(y, x):
        sideways = ts.maximum(raw(y, x - 2), raw(y, x + 2))
        return ts.minimum(raw(y, x), ts.maximum(sideways, ts.maximum(raw(y - 2, x), raw(y + 2, x))))

    clean = ts.compute((h, w), denoise)

    def plane(body):
        return clamped(ts.compute(half, body))

    gr, r, b, gb = (
        plane(lambda y, x, i=i, j=j: clean[2 * y + i, 2 * x + j]) for i in (0, 1) for j in (0, 1)
    )

    def mean(p, q):
        return (p + q + 1) >> 1

    def smoother(p, q, u, v):
        return ts.where(abs(p - q) < abs(u - v), mean(p, q), mean(u, v))

    g_r = plane(lambda y, x: smoother(gr(y, x + 1), gr(y, x), gb(y - 1, x), gb(y, x)))
    g_b = plane(lambda y, x: smoother(gb(y, x - 1), gb(y, x), gr(y + 1, x), gr(y, x)))

    def beside(own, colour, green, dy, dx):
        """A colour from two neighbours, corrected by how green differs from its own estimate."""
        return lambda y, x: (
            own(y, x)
            - mean(green(y, x), green(y + dy, x + dx))
            + mean(colour(y, x), colour(y + dy, x + dx))
        )

    def diagonal(own, colour, green, d):
        def pixel(y, x):
            corners = [(y, x), (y + d, x - d)], [(y, x - d), (y + d, x)]
            gaps = [abs(colour(*p) - colour(*q)) for p, q in corners]
            guesses = [
                own(y, x) - mean(green(*p), green(*q)) + mean(colour(*p), colour(*q))
                for p, q in corners
            ]
            return ts.where(gaps[0] < gaps[1], *guesses)

        return plane(pixel)

    def mosaic(*sites):
        def pixel(y, x):
            at = [site(y // 2, x // 2) for site in sites]
            even, odd = (ts.where(x % 2 == 0, *pair) for pair in (at[:2], at[2:]))
            return ts.where(y % 2 == 0, even, odd)

        return ts.compute((h, w), pixel)

    r_gr, r_gb = plane(beside(gr, r, g_r, 0, -1)), plane(beside(gb, r, g_r, 1, 0))
    b_gr, b_gb = plane(beside(gr, b, g_b, -1, 0)), plane(beside(gb, b, g_b, 0, 1))
    channels = [
        mosaic(r_gr, r, diagonal(g_b, r, g_r, 1), r_gb),
        mosaic(gr, g_r, g_b, gb),
        mosaic(b_gr, diagonal(g_r, b, g_b, -1), b, b_gb),
    ]
    matrix = ts.constant(np.int32([[427, -69, -102], [-92, 272, 76], [-56, -120, 432]]))
    curve = ts.constant(np.uint8(255 * np.linspace(0, 1, 1024) ** (1 / 2.2)))

    def pixel(y, x, c):
        mixed = sum(matrix[c, n] * each[y, x].astype("int32") for n, each in enumerate(channels))
        return curve[clamp(mixed >> 8, 0, 1023)]

    return [sensor], ts.compute((h, w, 3), pixel)
