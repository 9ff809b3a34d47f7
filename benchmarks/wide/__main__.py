"""Writes the models of the wide benchmark into FOLDER/profiled and FOLDER/unseen, for `benchmarks.peers`.

    pip install -e '.[wide]'
    python -m benchmarks.wide FOLDER [NAME ...]

The unseen models are only ever timed whole, so that they show what a user's own model will meet.
"""

from pathlib import Path

import onnx
import torch
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, neural_network, pipeline, preprocessing, svm

from benchmarks.engines import runtime_session
from benchmarks.measuring import command_line
from benchmarks.published.scikit_learn import samples
from benchmarks.wide import images, sequences
from benchmarks.wide.exporting import Case, dynamic_int8, float16, int4, qdq


def classical(estimator, count):
    rows, labels = samples(1000, seed=0)
    fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), estimator).fit(rows, labels)
    return Case(to_onnx(fitted, rows[:1], options={"zipmap": False}), {"X": samples(count, seed=1)[0]})


PROFILED = {
    "attention": sequences.attention,
    "box_head": images.box_head,
    "diffusion_unet": images.diffusion_unet,
    "distilgpt2_512": lambda: sequences.text_encoder("distilbert/distilgpt2", length=512),
    "faster_rcnn": images.faster_rcnn,
    "flow_warp": images.flow_warp,
    "forest_100": lambda: classical(ensemble.RandomForestClassifier(200, random_state=0), 100),
    "graph_network": images.graph_network,
    "gru_8": lambda: sequences.recurrent(torch.nn.GRU, 256, 8, 100),
    "logistic_1000": lambda: classical(linear_model.LogisticRegression(), 1000),
    "lraspp_bounded": lambda: images.segmenter("lraspp_mobilenet_v3_large", bound=512),
    "lstm": lambda: sequences.recurrent(torch.nn.LSTM, 256, 1, 100),
    "lstm_int8": lambda: dynamic_int8(sequences.recurrent(torch.nn.LSTM, 256, 1, 100)),
    "minilm_8": lambda: sequences.minilm(batch=8, length=64),
    "minilm_f16": lambda: float16(sequences.minilm()),
    "minilm_int4": lambda: int4(sequences.minilm(), accuracy_level=4),
    "minilm_int8": lambda: sequences.minilm("model_quantized.onnx"),
    "mobilenet_v2_qdq": lambda: qdq(images.classifier("mobilenet_v2")),
    "recommender": sequences.recommender,
    "resnet18_f16": lambda: float16(images.classifier("resnet18")),
    "resnet18_qdq": lambda: qdq(images.classifier("resnet18")),
    "ssdlite": images.ssdlite,
    "upsampling_head": images.upsampling_head,
    "whisper_tiny_encoder": lambda: sequences.encoder("openai/whisper-tiny", 1, 80, 3000),
}
UNSEEN = {
    "bilstm_int8_4": lambda: dynamic_int8(sequences.recurrent(torch.nn.LSTM, 320, 4, 60, bidirectional=True)),
    "deeplab_v3": lambda: images.segmenter("deeplabv3_mobilenet_v3_large"),
    "dinov2_small": lambda: sequences.encoder("facebook/dinov2-small", 1, 3, 224, 224),
    "distilbert_int8": lambda: dynamic_int8(sequences.text_encoder("distilbert/distilbert-base-uncased")),
    "e5_small_int4": lambda: int4(sequences.text_encoder("intfloat/e5-small-v2", batch=2, length=48)),
    "efficientnet_b0_f16_4": lambda: float16(images.classifier("efficientnet_b0", batch=4)),
    "latent_decoder": images.latent_decoder,
    "perceptron_200": lambda: classical(neural_network.MLPClassifier((128, 64), random_state=0), 200),
    "regnet_y_qdq": lambda: qdq(images.classifier("regnet_y_400mf")),
    "support_vectors_50": lambda: classical(svm.SVC(), 50),
    "t5_small_encoder": sequences.t5_encoder,
    "wav2vec2": lambda: sequences.encoder("facebook/wav2vec2-base-960h", 1, 48000),
}


def write(case, folder):
    (data := folder / "test_data_set_0").mkdir(parents=True, exist_ok=True)
    outputs = runtime_session(case.model, optimise=False).run(None, case.feeds)
    for kind, arrays in (("input", case.feeds.values()), ("output", outputs)):
        for n, array in enumerate(arrays):
            onnx.save_tensor(onnx.numpy_helper.from_array(array), data / f"{kind}_{n}.pb")
    shapes = (f"--input-shape={name}={','.join(map(str, array.shape))}" for name, array in case.feeds.items())
    (folder / "flags").write_text(case.flags or " ".join(shapes))
    onnx.save(case.model, folder / "model.onnx")


def main():
    parser = command_line(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the models to write (default: those that are not there yet)")
    args, models = parser.parse_args(), PROFILED | UNSEEN
    if unknown := [name for name in args.names if name not in models]:
        parser.error(f"no model is named '{unknown[0]}'; the names are {', '.join(models)}")
    for name in args.names or models:
        folder = args.folder / ("unseen" if name in UNSEEN else "profiled") / name
        if args.names or not (folder / "model.onnx").exists():
            torch.manual_seed(0)
            write(models[name](), folder)
            print(folder, flush=True)


if __name__ == "__main__":
    main()
