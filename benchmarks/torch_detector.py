"""A detector's own graph, interpreted in PyTorch: the baseline for GPUs."""

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch.fx.experimental.proxy_tensor import make_fx

from besra import formats
from besra.detect.graph_builder import DetectorGraphBuilder
from besra.detect.recipe import Recipe
from besra.graph import operators as ops
from besra.graph.operators.fused import FusedConv, ScaleShift
from besra.graph.operators.heads import DecodeBoxes
from besra.graph.operators.image import ImageInput
from besra.graph.passes import optimize_graph

CONFIDENCE = 0.25


class TorchDetector:
    """For batches of BGR frames of one size. Everything before the threshold is one CUDA graph."""

    def __init__(self, path, frame_shape, device, dtype=torch.float32, batch_size=1, is_compiled=False):
        pipeline = DetectorGraphBuilder(formats.read_model(path), Recipe())
        self.recipe, self.dtype = pipeline.recipe, dtype
        layers = optimize_graph(pipeline.build_graph("hard", agnostic=False)).get_required_layers()
        self.layers = layers[: 1 + next(i for i, x in enumerate(layers) if isinstance(x.op, DecodeBoxes))]
        self.constants = {
            pin: torch.tensor(
                pin.value,
                device=device,
                dtype=dtype if pin.value.dtype.kind == "f" and layer is not self.layers[-1] else None,
            )
            for layer in self.layers
            for pin in layer.inputs
            if pin.value is not None
        }
        for pin, tensor in self.constants.items():
            if tensor.ndim == 4:
                self.constants[pin] = tensor.contiguous(memory_format=torch.channels_last)
        self.frames = torch.zeros((batch_size, *frame_shape), dtype=torch.uint8, device=device)
        self.pinned = torch.zeros(self.frames.shape, dtype=torch.uint8, pin_memory=device == "cuda")
        size, frame_size = np.array(self.recipe.size), np.array(frame_shape[1::-1])
        self.resized_size = np.rint(frame_size * min(size / frame_size)).astype(int)
        self.resized_size = size if self.recipe.fit == "stretch" else self.resized_size
        self.origin = (size - self.resized_size) // 2 * (self.recipe.fit == "letterbox")
        self.inverse_scale, self.replay = frame_size / self.resized_size, None
        op = next(layer.op for layer in self.layers if isinstance(layer.op, ImageInput))
        self.scale, self.shift = torch.tensor([op.scale, op.shift], device=device, dtype=dtype)[
            ..., None, None
        ]
        self.bins = torch.tensor(self.layers[-1].op.coder.bins, device=device)
        if is_compiled:  # traced first, so that the compiler sees tensor operations and not this interpreter
            self.predict = torch.compile(
                make_fx(lambda frames: self.predict(frames))(self.frames), dynamic=False
            )
        if device == "cuda":
            self.capture()

    def capture(self):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # cuDNN picks its algorithms here, as it cannot while capturing
            for _ in range(3):
                self.predict(self.frames)
        torch.cuda.synchronize()
        self.replay = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.replay):
            self.predicted = self.predict(self.frames)

    def __call__(self, frames):
        """Return the boxes, scores, classes and frame indices of all frames, best first."""
        for frame, pinned, uploaded in zip(frames, self.pinned, self.frames, strict=True):
            pinned.numpy()[...] = frame
            uploaded.copy_(pinned, non_blocking=True)
        if self.replay:
            self.replay.replay()
        rows = self.predicted if self.replay else self.predict(self.frames)
        rows = rows[rows[:, 4] > CONFIDENCE]
        rows = rows[torchvision.ops.batched_nms(rows[:, :4], rows[:, 4], rows[:, 7], self.recipe.iou)]
        rows = rows.cpu().numpy()
        return (rows[:, :4] - np.tile(self.origin, 2)) * np.tile(self.inverse_scale, 2), *rows[:, 4:7].T

    def predict(self, frames):
        values = dict(self.constants)
        for layer in self.layers:
            operands = [frames] if isinstance(layer.op, ImageInput) else map(values.get, layer.inputs)
            results = self.evaluate(layer, layer.op, *operands)
            values.update(
                zip(layer.outputs, results if isinstance(results, tuple) else [results], strict=False)
            )
        return results

    def evaluate(self, layer, op, *x):
        shape = layer.tensors[0].shape
        match op:
            case ImageInput():
                return self.preprocess(x[0], op.margin)
            case FusedConv(conv, before, after):
                y = self.convolve(x[0], conv.resolve_geometry(x[0].shape, x[1].shape[2:]), x[1:3], conv.group)
                for activation in before:
                    y = self.evaluate(layer, activation, y)
                y = y + x[3] if x[3:] else y
                for activation in after:
                    y = self.evaluate(layer, activation, y)
                return y
            case ops.MaxPool():
                geometry = op.resolve_geometry(x[0].shape, op.kernel_shape)
                return F.max_pool2d(x[0], geometry.kernel, geometry.strides, geometry.pads[:2])
            case ops.Resize():
                return F.interpolate(x[0], shape[2:], mode="bilinear" if op.mode == "linear" else "nearest")
            case ops.Concat(axis):
                return torch.cat(x, axis)
            case ops.Split(axis):
                return x[0].split([tensor.shape[axis] for tensor in layer.tensors], axis)
            case ops.Gather(axis):
                return x[0].index_select(axis, x[1])
            case ops.Slice():
                slices = op.get_slices(x[0].shape, *(pin and pin.value for pin in layer.slots[1:]))
                return x[0][:, *slices[1:]]
            case ops.SpaceToDepth(side):
                return (
                    F.pixel_unshuffle(x[0], side)
                    .unflatten(1, (-1, side * side))
                    .transpose(1, 2)
                    .reshape(-1, *shape[1:])
                )
            case ScaleShift():
                return torch.addcmul(x[2], x[0], x[1])
            case DecodeBoxes():
                return self.decode(op, x[2], [field.float() for field in x[3:]])
        return {"Swish": F.silu, "Relu": F.relu, "Sigmoid": torch.sigmoid, "Add": torch.add}[
            type(op).__name__
        ](*x)

    def preprocess(self, frames, margin):
        x = frames.permute(0, 3, 1, 2).to(self.dtype)
        x = F.interpolate(x, self.resized_size[::-1].tolist(), mode="bilinear")
        (left, top), (right, bottom) = (
            self.origin.tolist(),
            (self.recipe.size - self.resized_size - self.origin).tolist(),
        )
        x = F.pad(
            x.flip(1) if self.recipe.color == "rgb" else x,
            (left, right, top, bottom),
            value=self.recipe.fill or 0,
        )
        x = F.pad(torch.addcmul(self.shift, x, self.scale), [margin[i] for i in (1, 3, 0, 2)])
        return x.contiguous(memory_format=torch.channels_last)

    @staticmethod
    def convolve(x, geometry, weights, group):
        top, left, bottom, right = geometry.pads
        if (top, left) != (bottom, right):
            x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
        return F.conv2d(x, *weights, geometry.strides, (top, left), geometry.dilations, group)

    def decode(self, op, anchors, fields):
        """Return rows of box, score, class, frame index and NMS group, for one anchor per cell."""
        t, logits, objectness, *_ = (
            None if maps[0] is None else torch.cat([x.flatten(2).mT for x in maps], 1).flatten(0, 1)
            for maps in zip(*op.group_levels(fields), strict=True)
        )
        scores, classes = logits.max(1)
        scores = scores.sigmoid() if op.score_transform.classes == "sigmoid" else scores
        if objectness is not None:
            scores = (
                scores
                * (objectness.sigmoid() if op.score_transform.objectness == "sigmoid" else objectness)[:, 0]
            )
        center, step, size = anchors.repeat(len(self.frames), 1).split(2, 1)
        if op.coder.kind == "distances":
            t = t.unflatten(1, (4, -1)).softmax(2) @ self.bins
            corners = center - t[:, :2] * step, center + t[:, 2:] * step
        else:
            middle, half = center + t[:, :2] * step, t[:, 2:].exp() * size / 2
            corners = middle - half, middle + half
        frame_indices = torch.arange(len(scores), device=scores.device) // len(anchors)
        columns = scores, classes, frame_indices, frame_indices * logits.shape[1] + classes
        return torch.cat([*corners, *(column[:, None].float() for column in columns)], 1)
