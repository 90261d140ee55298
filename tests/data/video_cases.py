"""Small videos in which frame i shows i as ten bars, over a red lower half."""

from fractions import Fraction

import av
import numpy as np
import torch

HEIGHT, WIDTH, BITS = 48, 80, 10
B_FRAMES = {"x264-params": "keyint=24:bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP = {"x264-params": B_FRAMES["x264-params"] + ":open-gop=1"}


def numbered_frames(numbers):
    frames = np.zeros((len(numbers), HEIGHT, WIDTH, 3), np.uint8)
    bits = np.array(numbers)[:, None] >> np.arange(BITS)[::-1] & 1
    frames[:, : HEIGHT // 2] = 255 * bits.repeat(WIDTH // BITS, axis=1)[:, None, :, None]
    frames[:, HEIGHT // 2 :, :, 0] = 255
    return frames


def numbers_shown(clips):
    """The numbers on (..., 3, T, H, W) frames of any scale, as nested lists."""
    height, width = clips.shape[-2:]
    centres = ((torch.arange(BITS) + 0.5) * width / BITS).long()
    bits = clips[..., 1, :, height // 4, :][..., centres] > 127
    return (bits * 2 ** torch.arange(BITS - 1, -1, -1)).sum(-1).tolist()


def encode(
    path,
    frames,
    *,
    ticks=None,
    rate=30,
    codec="libx264",
    options=B_FRAMES,
    muxer_options=None,
    aspect=None,
    colours=None,
):
    """`frames` is a count or an array. `ticks` are their times, in steps of 1 / rate."""
    frames = numbered_frames(range(frames)) if isinstance(frames, int) else frames
    with av.open(str(path), "w", options=muxer_options or {}) as container:
        stream = container.add_stream(codec, rate, options=dict(options))
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        stream.codec_context.pix_fmt = "yuv420p"
        stream.codec_context.thread_count = 1
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for tick, picture in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame = av.video.reformatter.VideoReformatter().reformat(
                frame, format="yuv420p", threads=1, **(colours or {})
            )
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def stream_copy(source, path, *, skip_packets=0, earlier_by_frames=0):
    """A copy without the first packets, or (in MP4) with an edit list that hides their frames."""
    with av.open(str(source)) as reader, av.open(str(path), "w") as writer:
        original = reader.streams.video[0]
        stream = writer.add_stream_from_template(original)
        shift = int(earlier_by_frames / original.average_rate / original.time_base)
        for packet in [packet for packet in reader.demux(original) if packet.size][skip_packets:]:
            packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
            writer.mux(packet)
    return path


def packet_spans(path):
    """Offset, size and keyframe flag of each video packet."""
    with av.open(str(path)) as container:
        return [(p.pos, p.size, p.is_keyframe) for p in container.demux(video=0) if p.size]


def with_hole(source, path, first_packet, last_packet):
    spans, data = packet_spans(source), bytearray(source.read_bytes())
    start, end = spans[first_packet][0], spans[last_packet][0]
    data[start:end] = bytes(end - start)
    path.write_bytes(data)
    return path


def hide_vp8_frame(path, index):
    """Clear a frame's "show" bit, as encoders do for their reference-only frames."""
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[index]
    data = bytearray(path.read_bytes())
    data[data.index(bytes(packet), packet.pos)] &= ~0x10
    path.write_bytes(data)


def with_display_matrix(source, path, a, b, c, d):
    """An MP4 whose pixel (x, y) is to be shown at (a x + c y, b x + d y)."""
    data = bytearray(source.read_bytes())
    start = data.index(b"tkhd") + 44
    matrix = [a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30]
    data[start : start + 36] = np.array(matrix, ">i4").tobytes()
    path.write_bytes(data)
    return path


def with_sound_and_cover(path, video=None):
    """Twenty seconds of silence and cover art, with the video of another file if one is given."""
    with av.open(str(path), "w") as writer:
        cover = writer.add_stream("mjpeg", 1)
        cover.codec_context.width, cover.codec_context.height, cover.codec_context.pix_fmt = (
            96,
            96,
            "yuvj420p",
        )
        cover.disposition = av.stream.Disposition.attached_pic.value
        sound = writer.add_stream("aac", 8000, layout="mono")
        if video:
            with av.open(str(video)) as reader:
                stream = writer.add_stream_from_template(reader.streams.video[0])
                for packet in reader.demux(video=0):
                    if packet.size:
                        packet.stream = stream
                        writer.mux(packet)
        art = av.VideoFrame.from_ndarray(np.zeros((96, 96, 3), np.uint8), format="rgb24")
        writer.mux(cover.encode(art) + cover.encode(None))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 160_000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        writer.mux(sound.encode(silence) + sound.encode(None))
    return path
