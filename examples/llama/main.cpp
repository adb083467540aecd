// Generates tokens from a bundle of export.py and a checkpoint, with no Python. Each line of the input is a
// prompt, as token ids. Each line of the output has the next token of every prompt.
#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <tilewright.hpp>

#include "../gpu.h"

namespace tw = tilewright;

namespace {

constexpr char kUsage[] =
    "usage: llama BUNDLE CHECKPOINT_FOLDER [--device cpu|cuda] [--new-tokens N] [--temperature T] [--top-k "
    "K]\n"
    "             [--top-p P] [--seed S] < prompts\n";
constexpr int64_t kPage = 16;

using Ints = std::vector<int64_t>;
using Options = std::map<std::string, std::string>;
using Clock = std::chrono::steady_clock;

void require(bool condition, const std::string& message) {
  if (!condition) throw std::runtime_error(message);
}

// A copy of some bytes on a device.
class Array : public tw::TensorView {
 public:
  Array(const void* host, size_t bytes, DLDataType dtype, const Ints& shape, DLDevice device)
      : Array(copy_of(host, bytes, device), dtype, shape, device) {}
  Array(const Ints& values, const Ints& shape, DLDevice device)
      : Array(values.data(), values.size() * sizeof(int64_t), tw::dtype_of<int64_t>(), shape, device) {}
  Array(const Ints& values, DLDevice device) : Array(values, {int64_t(values.size())}, device) {}

  Ints read() const {
    Ints values(numel());
    if (device().device_type == kDLCPU) return {data<int64_t>(), data<int64_t>() + numel()};
    gpu_read(values.data(), data(), values.size() * sizeof(int64_t));
    return values;
  }

 private:
  Array(std::shared_ptr<void> memory, DLDataType dtype, const Ints& shape, DLDevice device)
      : TensorView(memory.get(), dtype, shape, device), memory_(std::move(memory)) {}
  static std::shared_ptr<void> copy_of(const void* host, size_t bytes, DLDevice device) {
    if (device.device_type != kDLCPU) return {gpu_copy_of(host, bytes), gpu_free};
    return {memcpy(operator new(bytes), host, bytes), [](void* data) { operator delete(data); }};
  }
  std::shared_ptr<void> memory_;
};

// Fills the views that one safetensors file has, and crosses them off.
void load(const tw::Function& fill, const tw::Result& views, const std::filesystem::path& path,
          std::set<std::string>& missing) {
  const std::map<std::string, DLDataType> dtypes{
      {"F32", tw::dtype_of<float>()}, {"F16", tw::kFloat16}, {"BF16", tw::kBfloat16}};
  std::ifstream file(path, std::ios::binary);
  const auto read = [&, size = std::filesystem::file_size(path)](uint64_t start, uint64_t length) {
    require(start <= size && length <= size - start, path.string() + " is cut short or damaged");
    std::string bytes(length, 0);
    require(bool(file.seekg(start).read(bytes.data(), length)), "cannot read " + path.string());
    return bytes;
  };
  uint64_t length;
  memcpy(&length, read(0, 8).data(), 8);
  const auto header = nlohmann::json::parse(read(8, length));
  for (const auto& [name, entry] : header.items()) {
    if (!missing.erase(name)) continue;
    const tw::Tensor view = views[name].tensor();
    const auto dtype = dtypes.find(entry.at("dtype"));
    require(dtype != dtypes.end(), name + " is not of 16-bit or 32-bit floats");
    const uint64_t start = entry.at("data_offsets").at(0), end = entry.at("data_offsets").at(1);
    require(end - start == uint64_t(view.numel()) * dtype->second.bits / 8,
            name + " has another size than in the model that the bundle was made for");
    const std::string bytes = read(8 + length + start, end - start);
    fill(view,
         Array(bytes.data(), bytes.size(), dtype->second, entry.at("shape").get<Ints>(), view.device()));
  }
}

void load_all(const tw::Function& fill, const tw::Result& views, const std::string& folder) {
  std::set<std::string> missing;
  for (uint32_t at = 0; at < views.value().count; at += 2)
    missing.insert(views.value().as.items[at].as.string);
  for (const auto& file : std::filesystem::directory_iterator(folder))
    if (file.path().extension() == ".safetensors") load(fill, views, file.path(), missing);
  if (!missing.empty()) throw std::runtime_error("the checkpoint lacks " + *missing.begin());
}

void run(const std::string& bundle_path, const std::string& folder, const Options& options) {
  const int64_t new_tokens = std::stoll(options.at("--new-tokens"));
  const double temperature = std::stod(options.at("--temperature")), top_p = std::stod(options.at("--top-p"));
  const int64_t top_k = std::stoll(options.at("--top-k")), seed = std::stoll(options.at("--seed"));
  require(0 < new_tokens && new_tokens < (1 << 20), "--new-tokens must be from 1 to 2**20 - 1");
  const bool on_gpu = options.at("--device") != "cpu";
  require(!on_gpu || (options.at("--device") == "cuda" && gpu_open()), "there is no such device");
  const DLDevice device = on_gpu ? DLDevice{kDLCUDA, 0} : tw::kCpu;

  Ints ids, sizes, starts{0};
  for (std::string line; std::getline(std::cin, line); starts.push_back(ids.size())) {
    std::istringstream words(line);
    ids.insert(ids.end(), std::istream_iterator<int64_t>(words), {});
    sizes.push_back(ids.size() - starts.back());
    require(words.eof() && sizes.back() > 0, "a prompt must be one or more token ids, not '" + line + "'");
  }
  require(!sizes.empty(), "there is no prompt on the standard input");
  const auto pages_for = [&](int64_t size) { return (size + new_tokens + kPage - 1) / kPage; };
  const int64_t batch = sizes.size(), width = pages_for(*std::max_element(sizes.begin(), sizes.end()));
  Ints pages(batch * width, -1);
  int64_t used = 0;
  for (int64_t row = 0; row < batch; ++row)
    for (int64_t at = 0; at < pages_for(sizes[row]); ++at) pages[row * width + at] = used++;
  const Array table(pages, {batch, width}, device), lengths(sizes, device), tokens(sizes, device);

  const tw::Bundle bundle(bundle_path);
  const tw::Result made = bundle["allocate"](Array({0}, device), used * kPage), model = made[0];
  load_all(bundle["load"], made[1], folder);
  for (int64_t id : ids)
    require(0 <= id && id < model["model.embed_tokens"].tensor().size(0),
            "no token has the id " + std::to_string(id));

  const tw::Function decode = bundle["decode"], pick = bundle["pick"];
  const auto emit = [&](const tw::Result& logits) {
    pick(logits.tensor(), lengths, tokens, temperature, top_k, top_p, seed);
    const char* gap = "";
    for (int64_t token : tokens.read()) std::cout << std::exchange(gap, " ") << token;
    std::cout << std::endl;
    return Clock::now();
  };
  const Array prompts(ids, device), bounds(starts, device);
  const auto start = Clock::now(),
             first = emit(bundle["prefill"](model.value(), table, lengths, prompts, bounds));
  for (int64_t done = 1; done < new_tokens; ++done) emit(decode(model.value(), table, lengths, tokens));
  const std::chrono::duration<double> waited = first - start, rest = Clock::now() - first;
  std::cerr << "first token after " << waited.count() << " s, then "
            << batch * (new_tokens - 1) / rest.count() << " tokens/s\n";
}

}  // namespace

int main(int argc, char** argv) {
  Options options{{"--device", "cpu"}, {"--new-tokens", "32"}, {"--temperature", "0"},
                  {"--top-k", "0"},    {"--top-p", "1"},       {"--seed", "0"}};
  if (argc < 3 || argc % 2 == 0) return std::cerr << kUsage, 2;
  for (int at = 3; at < argc; at += 2) {
    if (!options.count(argv[at])) return std::cerr << kUsage, 2;
    options[argv[at]] = argv[at + 1];
  }
  try {
    run(argv[1], argv[2], options);
  } catch (const std::invalid_argument&) {
    return std::cerr << "an option's value is not a number\n" << kUsage, 2;
  } catch (const std::exception& error) {
    return std::cerr << error.what() << "\n", 1;
  }
}
