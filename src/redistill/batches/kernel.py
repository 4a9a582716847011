"""The Triton kernel that renders a batch. `fused.py` prepares its arguments.

Each program makes one block of one view. A line of a view is `side * CHANNELS` values, so the stores are contiguous and
the output is channels-last. Resampling is Pillow's: a triangle filter that widens as it shrinks and stays within the
box, across first, with a rounding after each pass.

A row of `table` (int64) describes one view:

    0: where its image starts in `pixels`    1, 2: the image's height and width
    3 to 6: the box's top, left, height and width    7: flip    8: the partner's row
    then `tiles` numbers for the order of the rows of tiles, and `tiles` for that of the columns
"""

# mypy: ignore-errors
# Triton reads annotations as part of its own language, so only the constants have them.

import triton
import triton.language as tl


@triton.jit
def _tap(place, centre, reach, start, length, size, order, tiles):
    """For places along one axis of the box: their weights, the image's pixels there, and whether there are any."""
    weight = tl.maximum(1 - tl.abs(place.to(tl.float32) + 0.5 - centre) / reach, 0.0)
    weight = tl.where((place >= 0) & (place < length), weight, 0.0)
    pixel = start + place
    exists = (pixel >= 0) & (pixel < size) & (weight > 0)
    if tiles > 1:
        tile = tl.maximum(size // tiles, 1)
        moves = exists & (pixel < size // tiles * tiles)  # A remainder stays put.
        shown = tl.load(order + pixel // tile, mask=moves, other=0).to(tl.int32)
        pixel = tl.where(moves, shown * tile + pixel % tile, pixel)
    return weight, pixel, exists


@triton.jit
def _view(pixels, row, y, x, channel, side, tiles, CHANNELS: tl.constexpr, LINES: tl.constexpr, VALUES: tl.constexpr):
    """Grey levels [LINES, VALUES] of the view that `row` of the table describes."""
    image = pixels + tl.load(row)  # This offset needs 64 bits. Those within one image do not.
    height = tl.load(row + 1).to(tl.int32)
    width = tl.load(row + 2).to(tl.int32)
    top = tl.load(row + 3).to(tl.int32)
    left = tl.load(row + 4).to(tl.int32)
    tall = tl.load(row + 5).to(tl.int32)
    wide = tl.load(row + 6).to(tl.int32)
    x = tl.where(tl.load(row + 7) != 0, side - 1 - x, x)

    scale_y = tall.to(tl.float32) / side
    scale_x = wide.to(tl.float32) / side
    reach_y = tl.maximum(scale_y, 1.0)
    reach_x = tl.maximum(scale_x, 1.0)
    centre_y = (y.to(tl.float32) + 0.5) * scale_y
    centre_x = (x.to(tl.float32) + 0.5) * scale_x
    first_y = tl.floor(centre_y - reach_y + 0.5).to(tl.int32)
    first_x = tl.floor(centre_x - reach_x + 0.5).to(tl.int32)

    block = tl.full((LINES, VALUES), 0.0, tl.float32)
    total_y = tl.full((LINES,), 0.0, tl.float32)
    down = 0
    while down < 2 * reach_y:
        weight_y, pixel_y, exists_y = _tap(first_y + down, centre_y, reach_y, top, tall, height, row + 9, tiles)
        lines = tl.full((LINES, VALUES), 0.0, tl.float32)
        total_x = tl.full((VALUES,), 0.0, tl.float32)
        across = 0
        while across < 2 * reach_x:
            weight_x, pixel_x, exists_x = _tap(
                first_x + across, centre_x, reach_x, left, wide, width, row + 9 + tiles, tiles
            )
            at = (pixel_y * width * CHANNELS)[:, None] + (pixel_x * CHANNELS + channel)[None, :]
            levels = tl.load(image + at, mask=exists_y[:, None] & exists_x[None, :], other=0)
            lines += levels.to(tl.float32) * weight_x[None, :]
            total_x += weight_x
            across += 1
        block += tl.floor(lines * (1 / total_x)[None, :] + 0.5) * weight_y[:, None]
        total_y += weight_y
        down += 1
    return tl.floor(block * (1 / total_y)[:, None] + 0.5)


# Triton would compile again for each pattern of numbers and addresses that are multiples of 16. The mix's box is
# random, and only the first kernel is checked.
@triton.jit(do_not_specialize=["mean", "std", "side", "tiles", "mix_top", "mix_left", "mix_bottom", "mix_right"])
def render(
    pixels,
    table,
    mean,
    std,
    views,
    side,
    tiles,
    mix_top,
    mix_left,
    mix_bottom,
    mix_right,
    partner_share,
    CHANNELS: tl.constexpr,
    LINES: tl.constexpr,
    VALUES: tl.constexpr,
):
    """Inside the mix's box, a view takes `partner_share` from its partner: all for CutMix, and some for Mixup."""
    blocks_across = (side * CHANNELS + VALUES - 1) // VALUES
    blocks = blocks_across * ((side + LINES - 1) // LINES)
    number = (tl.program_id(0) // blocks).to(tl.int64)
    first_line = tl.program_id(0) % blocks // blocks_across * LINES
    first_value = tl.program_id(0) % blocks_across * VALUES
    line = first_line + tl.arange(0, LINES)
    value = first_value + tl.arange(0, VALUES)
    y = tl.minimum(line, side - 1)  # Past the edge, a block repeats the last pixel and stores nothing.
    x = tl.minimum(value // CHANNELS, side - 1)
    channel = value % CHANNELS

    columns = 9 + 2 * tiles
    row = table + number * columns
    block = _view(pixels, row, y, x, channel, side, tiles, CHANNELS, LINES, VALUES)
    meets_lines = (first_line < mix_bottom) & (first_line + LINES > mix_top)
    meets_values = (first_value < mix_right * CHANNELS) & (first_value + VALUES > mix_left * CHANNELS)
    if meets_lines & meets_values:
        partner_row = table + tl.load(row + 8) * columns
        partner = _view(pixels, partner_row, y, x, channel, side, tiles, CHANNELS, LINES, VALUES)
        mixed = ((y >= mix_top) & (y < mix_bottom))[:, None] & ((x >= mix_left) & (x < mix_right))[None, :]
        block = tl.where(mixed, block + partner_share * (partner - block), block)

    inverse_std = 1 / tl.load(std + channel)
    block = block * (inverse_std / 255)[None, :] - (tl.load(mean + channel) * inverse_std)[None, :]
    view = views + number * side * side * CHANNELS
    inside = (line < side)[:, None] & (value < side * CHANNELS)[None, :]
    tl.store(view + (line * side * CHANNELS)[:, None] + value[None, :], block, mask=inside)
