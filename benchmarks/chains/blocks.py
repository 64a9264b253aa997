"""Blocks of torchvision, timm and transformers, built at a small size with random weights.

No constant of the rule was chosen on these.
"""

import timm.layers as layers
from timm.layers.cbam import CbamModule
from timm.models import convnext, mlp_mixer, regnet, vision_transformer
from torch import nn
from torchvision import ops
from torchvision.models import (
    densenet,
    efficientnet,
    mnasnet,
    mobilenetv2,
    resnet,
    shufflenetv2,
    squeezenet,
    swin_transformer,
)
from torchvision.models.convnext import CNBlock
from torchvision.models.googlenet import Inception
from torchvision.models.vision_transformer import EncoderBlock
from transformers import BertConfig, GemmaConfig, LlamaConfig, T5Config, Wav2Vec2Config
from transformers.models.bert import modeling_bert as bert
from transformers.models.gemma import modeling_gemma as gemma
from transformers.models.llama import modeling_llama as llama
from transformers.models.t5 import modeling_t5 as t5
from transformers.models.wav2vec2 import modeling_wav2vec2 as wav2vec2

from .variants import kernel_of

IMAGE, TOKENS, SOUND = (4, 16, 14, 14), (4, 24, 64), (4, 32, 100)
_TEXT = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4}
_BERT = BertConfig(
    **_TEXT, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, attn_implementation="eager"
)
_T5 = {"d_model": 64, "d_ff": 160, "dropout_rate": 0.0}
_SPEECH = Wav2Vec2Config(conv_dim=(32, 48), conv_kernel=(5, 3), conv_stride=(2, 2))

_BLOCKS = {
    "basic_block": (lambda: resnet.BasicBlock(16, 16), IMAGE),
    "bottleneck": (lambda: resnet.Bottleneck(16, 4), IMAGE),
    "stem": (lambda: nn.Sequential(ops.Conv2dNormActivation(16, 24, 7), nn.MaxPool2d(3, 2, 1)), IMAGE),
    "inverted_residual": (lambda: mobilenetv2.InvertedResidual(16, 16, 1, 3), IMAGE),
    "mnas_block": (lambda: mnasnet._InvertedResidual(16, 24, 5, 2, 3), IMAGE),
    "squeeze_excitation": (lambda: ops.SqueezeExcitation(16, 8), IMAGE),
    "fire": (lambda: squeezenet.Fire(16, 8, 16, 16), IMAGE),
    "dense_block": (lambda: densenet._DenseBlock(2, 16, 2, 8, 0.0), IMAGE),
    "inception": (lambda: Inception(16, 8, 8, 8, 8, 8, 8), IMAGE),
    "shuffle_unit": (lambda: shufflenetv2.InvertedResidual(16, 32, 2), IMAGE),
    "convnext_block": (lambda: CNBlock(16, 0.5, 0.0), IMAGE),
    "mbconv": (
        lambda: efficientnet.MBConv(efficientnet.MBConvConfig(2, 3, 1, 16, 16, 1), 0, nn.BatchNorm2d),
        IMAGE,
    ),
    "encoder_block": (lambda: EncoderBlock(4, 64, 128, 0.0, 0.0), TOKENS),
    "swin_block": (lambda: swin_transformer.SwinTransformerBlock(32, 4, [4, 4], [2, 2]), (2, 8, 8, 32)),
    "patch_merging": (lambda: swin_transformer.PatchMergingV2(32), (4, 8, 8, 32)),
    "mlp": (lambda: layers.Mlp(64, 192), TOKENS),
    "glu_mlp": (lambda: layers.GluMlp(64, 192), TOKENS),
    "swiglu_norm": (lambda: layers.SwiGLU(64, 128, norm_layer=nn.LayerNorm), TOKENS),
    "patch_embedding": (lambda: layers.PatchEmbed(14, 2, 16, 48, norm_layer=nn.LayerNorm), IMAGE),
    "eca": (lambda: layers.EcaModule(16), IMAGE),
    "cbam": (lambda: CbamModule(16, rd_channels=8), IMAGE),
    "selective_kernel": (lambda: layers.SelectiveKernel(16, 16), IMAGE),
    "split_attention": (lambda: layers.SplitAttn(16, 16, norm_layer=nn.BatchNorm2d), IMAGE),
    "global_context": (lambda: layers.GlobalContext(16, rd_channels=8), IMAGE),
    "separable_convolution": (lambda: layers.SeparableConvNormAct(16, 32), IMAGE),
    "vit_block": (lambda: vision_transformer.Block(64, 4, qkv_bias=True), TOKENS),
    "mixer_block": (lambda: mlp_mixer.MixerBlock(64, 24), TOKENS),
    "gated_mlp_block": (lambda: mlp_mixer.SpatialGatingBlock(64, 24), TOKENS),
    "convnext_v2_block": (lambda: convnext.ConvNeXtBlock(16, use_grn=True, ls_init_value=None), IMAGE),
    "regnet_block": (lambda: regnet.Bottleneck(16, 16, group_size=8), IMAGE),
    "bert_layer": (lambda: bert.BertLayer(_BERT), TOKENS),
    "bert_head": (lambda: bert.BertPredictionHeadTransform(_BERT), TOKENS),
    "bert_pooler": (lambda: bert.BertPooler(_BERT), TOKENS),
    "llama_mlp": (
        lambda: nn.Sequential(llama.LlamaRMSNorm(64), llama.LlamaMLP(LlamaConfig(**_TEXT))),
        TOKENS,
    ),
    "gemma_mlp": (
        lambda: nn.Sequential(gemma.GemmaMLP(GemmaConfig(**_TEXT)), gemma.GemmaRMSNorm(64)),
        TOKENS,
    ),
    "t5_relu": (lambda: t5.T5LayerFF(T5Config(**_T5)), TOKENS),
    "t5_gated": (lambda: t5.T5LayerFF(T5Config(**_T5, feed_forward_proj="gated-gelu")), TOKENS),
    "speech_group_norm": (lambda: wav2vec2.Wav2Vec2GroupNormConvLayer(_SPEECH, 1), SOUND),
    "speech_layer_norm": (lambda: wav2vec2.Wav2Vec2LayerNormConvLayer(_SPEECH, 1), SOUND),
}

KERNELS = [
    kernel_of(name, lambda make=make, shape=shape: (make(), shape)) for name, (make, shape) in _BLOCKS.items()
]
