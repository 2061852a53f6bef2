"""Finding, reading and supporting the checkpoint."""

from firstlight.doctor.catalogue.entry import Entry, fix, proof, symptom
from firstlight.doctor.finding import Text
from firstlight.errors import Cause

_HUB = r"huggingface|\bhf[.-]|modelscope|hf_hub|xet"

ENTRIES = (
    Entry(
        Cause.MODEL_NOT_FOUND,
        Text(
            "The model's name is neither a complete local directory nor a repository.",
            "模型名称既不是完整的本地目录，也不是存在的仓库。",
        ),
        details=(fix("The name is {model}.", "名称为 {model}。"),),
        signs=(
            proof(
                "Repo id must",
                "Repository Not Found for url",
                "RepositoryNotFoundError",
                "RevisionNotFoundError",
                "is not a local folder * a valid",
                "is not a valid git identifier",
                "Incorrect path_or_model_id",
                "Cannot find any * model weights",
            ),
            symptom(
                "Invalid repository ID or local directory",
                "Could not detect config format",
                "No supported config format found",
                "Can't load the configuration of",
                "Can't load tokenizer for",
                "does not appear to have a file named",
                "no file named * found in directory",
                "Unrecognized model in",
                "NotExistError",
                "model * path * does not exist",
            ),
            symptom("No such file or directory", line=r"config\.json|\.gguf"),
        ),
        captures=(r"(?:specified|is 96|repo_name'): '(?P<model>[^']+)'",),
        fixes=(
            fix(
                "For a local model, pass the absolute path of the directory that holds config.json and the weights. "
                "In a container, mount it (`-v`) and use the path inside.",
                "本地模型请传入包含 config.json 和权重的目录的绝对路径。在容器中需先挂载（`-v`），并使用容器内的路径。",
            ),
            fix(
                "For a hub model, check the spelling (`owner/name`) and revision. "
                "A private repository looks missing until HF_TOKEN is set.",
                "Hub 上的模型请核对拼写（`owner/name`）和 revision。未设置 HF_TOKEN 时，私有仓库会显示为不存在。",
            ),
        ),
        source="huggingface_hub's `utils/_validators.py`; vLLM's `transformers_utils/config.py`",
    ),
    Entry(
        Cause.HUB_ACCESS,
        Text("The model hub refused the download, or could not be reached.", "模型仓库拒绝了下载，或无法连接。"),
        signs=(
            proof(
                "gated repo",
                "GatedRepoError",
                "Access to model * is restricted",
                "couldn't connect to * to load",
                "OfflineModeIsEnabled",
                "outgoing traffic has been disabled",
                "Invalid user token",
                "Invalid credentials in Authorization",
                "CAS service error",
                unless="private or gated",
            ),
            proof(
                "Max retries exceeded",
                "Read timed out",
                "ConnectTimeout",
                "ConnectError",
                "ReadTimeout",
                "name resolution",
                "Network is unreachable",
                "CERTIFICATE_VERIFY_FAILED",
                "ProxyError",
                "Too Many Requests",
                "403 Client Error",
                "403 Forbidden",
                "Server Error * for url",
                "Connection reset by peer",
                "IncompleteRead",
                stack=_HUB,
            ),
            symptom(
                "LocalEntryNotFoundError",
                "401 Client Error",
                "Cannot find an appropriate cached snapshot",
                "Error retrieving file list",
                "error downloading or loading vocab file",
            ),
        ),
        explains=(Cause.MODEL_NOT_FOUND,),
        fixes=(
            fix(
                "Accept the model's licence on its page, and set HF_TOKEN to a token of that account (in a container: "
                "`-e HF_TOKEN`).",
                "在模型页面接受许可协议，并把 HF_TOKEN 设为该账号的令牌（容器中用 `-e HF_TOKEN`）。",
                lambda v: v.shows("(?i)gated|restricted|40[13] |token"),
            ),
            fix(
                "Check DNS, the proxy (HTTPS_PROXY) and HF_HUB_OFFLINE. Where the hub is blocked, "
                "set HF_ENDPOINT to a mirror, or VLLM_USE_MODELSCOPE=true (SGLang: SGLANG_USE_MODELSCOPE).",
                "检查 DNS、代理（HTTPS_PROXY）和 HF_HUB_OFFLINE。无法访问 Hub 时，把 HF_ENDPOINT 设为镜像，"
                "或设置 VLLM_USE_MODELSCOPE=true（SGLang 为 SGLANG_USE_MODELSCOPE）。",
                lambda v: not v.shows("(?i)gated|restricted"),
            ),
            fix("Or download the model elsewhere, and pass its directory.", "或者在别处下载模型，再传入其目录。"),
        ),
        source="Transformers' `utils/hub.py`; huggingface_hub's environment variables",
    ),
    Entry(
        Cause.CHECKPOINT_CORRUPT,
        Text(
            "A file of the checkpoint is cut short, missing, or only a Git LFS pointer.",
            "模型文件不完整、缺失，或只是 Git LFS 指针。",
        ),
        signs=(
            proof(
                "Error while deserializing header",
                "HeaderTooLarge",
                "MetadataIncompleteBuffer",
                "InvalidHeaderDeserialization",
                "PytorchStreamReader failed",
                "invalid load key",
                "without having git-lfs installed",
                "is not a valid JSON file",
                "Consistency check failed: file should be",
                "GGUF magic invalid",
                "file might be corrupted",
                "pickle data was truncated",
                "Weight files referenced in index but missing",
            ),
            proof("No such file or directory", line=r"-of-\d+\.(?:safetensors|bin)"),
            symptom(
                "JSONDecodeError",
                "EOF while parsing",
                "expected value at line 1",
                "Ran out of input",
                "ParseFromArray",
                "could not parse ModelProto",
                "ParseFromString",
                "Error parsing message",
                stack=r"tokeniz|safetensors|weight_utils|serialization|sentencepiece|configuration_utils",
            ),
        ),
        fixes=(
            fix(
                "Compare the files' sizes (`ls -lL`) with the repository's. "
                "A weight file of about 130 bytes is a pointer: run `git lfs pull`.",
                "对照仓库检查文件大小（`ls -lL`）。约 130 字节的权重文件只是指针：请运行 `git lfs pull`。",
            ),
            fix(
                "Check that the disk has room, and download the damaged files again: "
                "`hf download REPO FILE --force-download`.",
                "确认磁盘空间充足，再重新下载损坏的文件：`hf download REPO FILE --force-download`。",
            ),
        ),
        source="the safetensors format; Git LFS's pointer specification",
    ),
    Entry(
        Cause.ARCHITECTURE_UNSUPPORTED,
        Text(
            "This version of the engine, or of Transformers, does not know the model's architecture.",
            "当前版本的引擎或 Transformers 不认识该模型架构。",
        ),
        details=(fix("The architecture is {architecture}.", "该架构为 {architecture}。"),),
        signs=(
            proof(
                "Transformers does not recognize this architecture",
                "Model architectures * are not supported for now",
                "has no vLLM implementation",
                "has no SGlang implementation",
                "Transformers implementation of * is not compatible",
                "was supported in vLLM until",
                "is not supported in-tree anymore",
                "Unsupported architectures",
                "GGUF model with architecture * is not supported",
                "Cannot find model module",
                "Unknown gguf model_type",
                "Unsupported model architecture",
            ),
            symptom("No model architectures are specified", "Unrecognized configuration class"),
            symptom("KeyError", tip=r"configuration_auto\.py"),
        ),
        captures=(
            r"(?:model type `|architectures \['|with architecture )(?P<architecture>[\w.-]+)",
            r"(?P<architecture>\w{1,80}) has no \w+ impl",
            r"until v(?P<last_release>[\d.]*\d)",
        ),
        fixes=(
            fix(
                "Use vLLM {last_release}, the last release with this architecture.",
                "请使用 vLLM {last_release}，它是支持该架构的最后一个版本。",
            ),
            fix(
                "Upgrade {engine} in a fresh environment, to the version that the model's card names. "
                "It brings the Transformers that fits.",
                "在新环境中把 {engine} 升级到模型卡片要求的版本，它会带上配套的 Transformers。",
                lambda v: "last_release" not in v,
            ),
            fix(
                "Look the `architectures` entry of config.json up in {engine}'s list of supported models.",
                "在 {engine} 的支持模型列表中查找 config.json 里的 `architectures`。",
            ),
        ),
        source="vLLM's `model_executor/models/registry.py`",
    ),
    Entry(
        Cause.QUANTIZATION_UNSUPPORTED,
        Text(
            "The quantization method does not fit the checkpoint, the engine or the GPU.",
            "量化方法与模型、引擎或 GPU 不匹配。",
        ),
        signs=(
            proof(
                "Cannot find the config file for",
                "Unknown quantization method",
                "Unknown quantization type",
                "quantization method * is not supported for the current GPU",
                "Quantization scheme is not supported for",
                "Quantization method specified in the model config",
                "quantization is currently not supported in",
                "quantization method * is deprecated and will be removed",
                "No compressed-tensors compatible scheme",
                "does not support BitsAndBytes quantization",
                "Unsupported quantization",
                "Unsupported num_bits",
                "does not support * quantization",
                "quantization is not supported",
                "Unsupported weight strategy",
                "Unsupported GGML type",
                "is not a valid GGMLQuantizationType",
                "Failed to find a kernel that can implement the WNA16",
                "weight quantization is supported for",
                "Marlin does not support",
                "Invalid quantization method",
                "MoE backend supports the deployment configuration",
                "platform does not support NVFP4",
            ),
        ),
        captures=(r"in the model config \((?P<own_method>[\w-]+)", r"Minimum capability: (?P<least>\d+)"),
        fixes=(
            fix(
                "Leave --quantization out: the checkpoint's config.json names its method, "
                "and the flag does not convert weights to AWQ or GPTQ.",
                "去掉 --quantization：量化方法由模型的 config.json 决定，该参数不会把权重转换成 AWQ 或 GPTQ。",
                lambda v: v.shows("config file for|does not match"),
                {"--quantization": None},
            ),
            fix(
                "Pass --allow-deprecated-quantization.",
                "加上 --allow-deprecated-quantization。",
                lambda v: v.shows("is deprecated"),
                {"--allow-deprecated-quantization": ""},
            ),
            fix("This method needs a GPU of sm_{least} or later.", "该方法需要 sm_{least} 或更新的 GPU。"),
            fix(
                "Use a checkpoint in a format that {engine} supports on this hardware, or the unquantized one. "
                "A new format may need a newer {engine}.",
                "换用 {engine} 在该硬件上支持的量化格式，或未量化的模型。新格式可能需要更新的 {engine}。",
            ),
        ),
        source="vLLM's `config/model.py`, and its table of quantization hardware",
    ),
    Entry(
        Cause.DTYPE_UNSUPPORTED,
        Text(
            "The data type does not suit this GPU, model or quantization method.",
            "数据类型与 GPU、模型或量化方法不匹配。",
        ),
        signs=(
            proof(
                "Bfloat16 is only supported on GPUs",
                "is not supported for quantization method",
                "does not support float16",
                "doesn't support bfloat16",
                "does not support bfloat16",
                "only support fp16 and bf16",
                "Unknown dtype",
                "Feature '.bf16' requires",
                "BF16 is only supported on",
            ),
            symptom("not implemented for 'Half'", "not implemented for 'BFloat16'"),
        ),
        fixes=(
            fix(
                "Set --dtype float16.",
                "设置 --dtype float16。",
                lambda v: not v.shows("support float16|'Half'"),
                {"--dtype": "float16"},
            ),
            fix(
                "Set --dtype bfloat16.",
                "设置 --dtype bfloat16。",
                lambda v: v.shows("support float16|'Half'") and not v.below("capability", 8),
                {"--dtype": "bfloat16"},
            ),
            fix(
                "If the model refuses float16 and the GPU or the quantization refuses bfloat16, "
                "use an unquantized checkpoint with --dtype float32, or another quantization.",
                "如果模型不支持 float16，而 GPU 或量化方法又不支持 bfloat16，请用未量化的模型加 --dtype float32，"
                "或换一种量化。",
            ),
        ),
        source="vLLM's `platforms/cuda.py` and `config/model.py`",
    ),
    Entry(
        Cause.REMOTE_CODE_REQUIRED,
        Text(
            "The model brings Python code of its own, and running it was not allowed.",
            "该模型自带 Python 代码，但未被允许执行。",
        ),
        signs=(
            proof(
                "contains custom code which must be executed",
                "requires you to execute * on your local machine",
                "Please pass the argument `trust_remote_code=True`",
            ),
            symptom(
                "consider setting `trust_remote_code=True`",
                "Tokenizer class * does not exist or is not currently imported",
                "set the option `trust_remote_code=True`",
            ),
        ),
        fixes=(
            fix(
                "Read the repository's code. If you trust it, pass --trust-remote-code (Python: "
                "trust_remote_code=True).",
                "先审阅仓库中的代码。如果信任它，加上 --trust-remote-code（Python 中为 trust_remote_code=True）。",
                change={"--trust-remote-code": ""},
            ),
            fix(
                "If that is set already, the tokenizer or a wrapper is loading the model without it.",
                "如果已经设置，说明分词器或外层封装在加载模型时没有传入该选项。",
                lambda v: v.shows("--trust.remote.code |resolve_trust"),
            ),
        ),
        source="Transformers' `dynamic_module_utils.py`",
    ),
    Entry(
        Cause.MAX_MODEL_LEN_TOO_LARGE,
        Text("The context length asked for is longer than the model's.", "请求的上下文长度超过了模型的上限。"),
        details=(
            fix("{asked} tokens were asked of a model of {limit}.", "请求了 {asked} 个 token，而模型上限为 {limit}。"),
        ),
        signs=(
            proof(
                "is greater than the derived max_model_len",
                "is greater than the derived context_length",
                "User-specified max_model_len * is greater",
            ),
        ),
        captures=(r"\((?P<asked>\d+)\) is greater than the derived \w+ \((?:\w+=)?(?P<limit>\d+)",),
        fixes=(
            fix(
                "Set --max-model-len {limit}.", "设置 --max-model-len {limit}。", change={"--max-model-len": "{limit}"}
            ),
            fix(
                "If the model's card allows YaRN, extend it (prefer the card's own figures): --hf-overrides '{yarn}'.",
                "如果模型卡片支持 YaRN，可以扩展长度（以卡片给出的数值为准）：--hf-overrides '{yarn}'。",
                change={"--hf-overrides": "{yarn}"},
            ),
            fix(
                "Or leave --max-model-len out. Overriding the check alone gives wrong output past the model's limit.",
                "或者去掉 --max-model-len。仅跳过这项检查，超出上限的部分会输出错误结果。",
            ),
        ),
        source="vLLM's `config/model.py`; Qwen's model cards",
    ),
)
