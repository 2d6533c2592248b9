#include "models/resnet.h"

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/pooling.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "models/layers.h"

namespace muster::models {

namespace nn = torch::nn;
using torch::Tensor;

namespace {

/// The fields of Transformers' `ResNetConfig` that affect the computation, with its defaults.
struct ResNetConfig {
  explicit ResNetConfig(const ConfigReader& read) {
    read.size("num_channels", channels);
    read.size("embedding_size", embedding_size);
    read.sizes("hidden_sizes", hidden_sizes);
    read.sizes("depths", depths);
    if (depths.size() != hidden_sizes.size()) read.refuse("depths", "as long as hidden_sizes");
    if (std::reduce(depths.begin(), depths.end()) > kMaxLayers) {
      read.refuse("depths", std::to_string(kMaxLayers) + " layers at most");
    }
    std::string layer_type = "bottleneck";
    read.text("layer_type", layer_type);
    has_bottlenecks = layer_type == "bottleneck";
    if (!has_bottlenecks && layer_type != "basic") read.refuse("layer_type", "basic or bottleneck");
    read.activation("hidden_act", activation);
    read.flag("downsample_in_first_stage", downsample_in_first_stage);
    read.flag("downsample_in_bottleneck", downsample_in_bottleneck);
    if (const auto* names = read.find("id2label")) labels = std::ssize(*names);
    read.size("num_labels", labels);
    if (labels == 0) read.refuse("id2label", "filled with one label or more");
  }

  std::int64_t channels = 3;
  std::int64_t embedding_size = 64;
  std::vector<std::int64_t> hidden_sizes = {256, 512, 1024, 2048};
  std::vector<std::int64_t> depths = {3, 4, 6, 3};
  bool has_bottlenecks = true;
  Activation activation = Activation::kRelu;
  bool downsample_in_first_stage = false;
  bool downsample_in_bottleneck = false;
  std::int64_t labels = 2;
};

struct Convolution {
  std::int64_t inputs;
  std::int64_t outputs;
  std::int64_t kernel;
  std::int64_t stride = 1;
};

/// A convolution with its normalisation, which the other layers add to.
class ResNetShortCut : public nn::Module {
 public:
  explicit ResNetShortCut(const Convolution& shape)
      : convolution_(register_module(
            "convolution", nn::Conv2d(nn::Conv2dOptions(shape.inputs, shape.outputs, shape.kernel)
                                          .stride(shape.stride)
                                          .padding(shape.kernel / 2)
                                          .bias(false)))),
        normalization_(register_module("normalization", nn::BatchNorm2d(shape.outputs))) {}

  virtual Tensor forward(const Tensor& x) { return normalization_(convolution_(x)); }

 private:
  nn::Conv2d convolution_;
  nn::BatchNorm2d normalization_;
};

class ResNetConvLayer : public ResNetShortCut {
 public:
  ResNetConvLayer(const Convolution& shape, std::optional<Activation> activation)
      : ResNetShortCut(shape) {
    if (activation) {
      activation_ = add_child<ActivationFunction>(*this, "activation", *activation);
    } else {
      register_module("activation", nn::Identity());
    }
  }

  Tensor forward(const Tensor& x) override {
    const Tensor normal = ResNetShortCut::forward(x);
    return activation_ ? activation_->forward(normal) : normal;
  }

 private:
  std::shared_ptr<ActivationFunction> activation_;
};

class ResidualLayer : public nn::Module {
 public:
  ResidualLayer(const ResNetConfig& config, std::int64_t inputs, std::int64_t outputs,
                std::int64_t stride)
      : Module(config.has_bottlenecks ? "ResNetBottleNeckLayer" : "ResNetBasicLayer") {
    if (inputs != outputs || stride != 1) {
      shortcut_ =
          add_child<ResNetShortCut>(*this, "shortcut", Convolution{inputs, outputs, 1, stride});
    } else {
      register_module("shortcut", nn::Identity());
    }
    const auto add = [&](const Convolution& shape, std::optional<Activation> activation) {
      layer_->push_back(std::make_shared<ResNetConvLayer>(shape, activation));
    };
    if (config.has_bottlenecks) {
      const std::int64_t narrow = outputs / 4;
      // Transformers gives the config's activation to the end of a layer only.
      add({inputs, narrow, 1, config.downsample_in_bottleneck ? stride : 1}, Activation::kRelu);
      add({narrow, narrow, 3, config.downsample_in_bottleneck ? 1 : stride}, Activation::kRelu);
      add({narrow, outputs, 1}, std::nullopt);
    } else {
      add({inputs, outputs, 3, stride}, Activation::kRelu);
      add({outputs, outputs, 3}, std::nullopt);
    }
    register_module("layer", layer_);
    activation_ = add_child<ActivationFunction>(*this, "activation", config.activation);
  }

  Tensor forward(const Tensor& x) {
    const Tensor change = layer_->forward(x);
    return activation_->forward(change + (shortcut_ ? shortcut_->forward(x) : x));
  }

 private:
  std::shared_ptr<ResNetShortCut> shortcut_;
  nn::Sequential layer_;
  std::shared_ptr<ActivationFunction> activation_;
};

class ResNetStage : public nn::Module {
 public:
  ResNetStage(const ResNetConfig& config, std::size_t stage)
      : layers_(register_module("layers", nn::Sequential())) {
    const std::int64_t inputs = stage == 0 ? config.embedding_size : config.hidden_sizes[stage - 1];
    const std::int64_t outputs = config.hidden_sizes[stage];
    const std::int64_t stride = stage > 0 || config.downsample_in_first_stage ? 2 : 1;
    layers_->push_back(std::make_shared<ResidualLayer>(config, inputs, outputs, stride));
    for (std::int64_t layer = 1; layer < config.depths[stage]; ++layer) {
      layers_->push_back(std::make_shared<ResidualLayer>(config, outputs, outputs, 1));
    }
  }

  Tensor forward(const Tensor& x) { return layers_->forward(x); }

 private:
  nn::Sequential layers_;
};

class ResNetEncoder : public nn::Module {
 public:
  explicit ResNetEncoder(const ResNetConfig& config)
      : stages_(register_module("stages", nn::ModuleList())) {
    for (std::size_t stage = 0; stage < config.depths.size(); ++stage) {
      stages_->push_back(std::make_shared<ResNetStage>(config, stage));
    }
  }

  Tensor forward(Tensor x) {
    for (const auto& stage : *stages_) x = stage->as<ResNetStage>()->forward(x);
    return x;
  }

 private:
  nn::ModuleList stages_;
};

class ResNetEmbeddings : public nn::Module {
 public:
  explicit ResNetEmbeddings(const ResNetConfig& config)
      : embedder_(add_child<ResNetConvLayer>(
            *this, "embedder", Convolution{config.channels, config.embedding_size, 7, 2},
            config.activation)),
        pooler_(register_module("pooler",
                                nn::MaxPool2d(nn::MaxPool2dOptions(3).stride(2).padding(1)))) {}

  Tensor forward(const Tensor& pixels) { return pooler_(embedder_->forward(pixels)); }

 private:
  std::shared_ptr<ResNetConvLayer> embedder_;
  nn::MaxPool2d pooler_;
};

class ResNetModel : public nn::Module {
 public:
  explicit ResNetModel(const ResNetConfig& config)
      : embedder_(add_child<ResNetEmbeddings>(*this, "embedder", config)),
        encoder_(add_child<ResNetEncoder>(*this, "encoder", config)),
        pooler_(register_module("pooler", nn::AdaptiveAvgPool2d(1))) {}

  Tensor forward(const Tensor& pixels) {
    return pooler_(encoder_->forward(embedder_->forward(pixels)));
  }

 private:
  std::shared_ptr<ResNetEmbeddings> embedder_;
  std::shared_ptr<ResNetEncoder> encoder_;
  nn::AdaptiveAvgPool2d pooler_;
};

class ResNetForImageClassification : public ImageClassifier {
 public:
  explicit ResNetForImageClassification(const ResNetConfig& config)
      : channels_(config.channels),
        resnet_(add_child<ResNetModel>(*this, "resnet", config)),
        classifier_(register_module(
            "classifier",
            nn::Sequential(nn::Flatten(), nn::Linear(config.hidden_sizes.back(), config.labels)))) {
  }

  std::int64_t channels() const override { return channels_; }

  Tensor forward(const Tensor& pixels) override {
    return classifier_->forward(resnet_->forward(pixels));
  }

 private:
  std::int64_t channels_;
  std::shared_ptr<ResNetModel> resnet_;
  nn::Sequential classifier_;
};

}  // namespace

std::shared_ptr<ImageClassifier> make_resnet(const nlohmann::json& config) {
  return std::make_shared<ResNetForImageClassification>(ResNetConfig(ConfigReader(config)));
}

}  // namespace muster::models
