#!/usr/bin/env bash
# Measures everything in benchmarks.md: docs/benchmarks.sh FOLDER [SECTION...]
# FOLDER holds the peers, as "Measuring again" there says. Results go to FOLDER/results.
set -euo pipefail
cd "${1:?Name the folder that holds the peers.}"
shift
mkdir -p models results
export ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1

SECTIONS="models engines gguf accuracy transformers hybrids memory serving speculation constraints kernels"
SMALL=HuggingFaceTB/SmolLM2-135M-Instruct
LARGE=HuggingFaceTB/SmolLM2-1.7B-Instruct
THREADS=$(nproc)

# Flags are split into words where they are used. These are the fastest settings that we found for llama.cpp's server.
# One slot reuses a shared prefix best. Without -kvu, batches can be half as fast. Repacking slows a prompt, and speeds a batch up.
declare -A SLOTS=(
    [mixed]="-np 32 -c 16384 -kvu"
    [single]="-np 1 -c 2048"
    [shared-prefix]="-np 1 -c 2048"
    [long]="-np 4 -c 8192"
    [eight]="-np 8 -c 2048 -kvu"
    [prompt]="-np 1 -c 2048 --no-repack"
)
# ik_llama.cpp's flash attention can abort with several slots. -rtr repacks the weights at load.
declare -A IK_SLOTS=(
    [mixed]="-np 32 -c 16384 -fa off -rtr"
    [single]="-np 1 -c 2048 -rtr"
    [shared-prefix]="-np 1 -c 2048 -rtr"
    [long]="-np 1 -c 2048 -rtr"
    [eight]="-np 8 -c 2048 -fa off -rtr"
    [prompt]="-np 1 -c 2048"
)

servers=() peers=()
trap stop_servers EXIT

# serve NAME COMMAND...: start a server on a free port, and make it a peer of the next `bench`.
serve() {
    local name=$1 port
    shift
    port=$(python -c 'from minipaged.bench.processes import free_port; print(free_port())')
    url=http://127.0.0.1:$port
    "$@" --host 127.0.0.1 --port "$port" >"results/$name.log" 2>&1 &
    servers+=($!) peers+=(--peer "$name=$url")
    until curl --silent --fail --output /dev/null "$url/health"; do
        kill -0 $! || { echo "$name did not start: see results/$name.log" >&2; exit 1; }
        sleep 0.2
    done
}

stop_servers() {
    for server in "${servers[@]}"; do
        kill -KILL "$server" && wait "$server" || true
    done 2>/dev/null
    servers=() peers=()
}

llama_cpp() {
    serve llama.cpp llama.cpp/build/bin/llama-server -t "$THREADS" -fa on --cache-ram 0 --ctx-checkpoints 0 -m "$@"
}

ik_llama_cpp() {
    serve ik_llama.cpp ik_llama.cpp/build/bin/llama-server -t "$THREADS" --cache-ram 0 --ctx-checkpoints 0 -m "$@"
}

# bench NAME FLAGS...: time ourselves beside the servers that are running, then stop them.
bench() {
    local name=$1
    shift
    echo "## $name"
    minipaged bench --json "results/$name.json" "${peers[@]}" "$@"
    stop_servers
}

module() {
    echo "## $*"
    python -m "minipaged.bench.$1" "${@:2}"
}

# Each of these makes a model once. After an interruption, delete the one that was being made.
shape() {
    [[ -d models/$1 ]] || python -m minipaged.bench.shapes "$1" "models/$1"
}

convert() { # NAME FOLDER TYPE FLAGS...
    [[ -f models/$1-$3.gguf ]] || openvino/bin/python llama.cpp/convert_hf_to_gguf.py "$2" --outtype "$3" \
        --outfile "models/$1-$3.gguf" "${@:4}"
}

export_to_openvino() {
    [[ -d models/openvino-$1 ]] || openvino/bin/optimum-cli export openvino -m $SMALL \
        --weight-format "$1" --task text-generation-with-past "models/openvino-$1"
}

download() {
    python -c "import huggingface_hub as hub; print(hub.snapshot_download('$1', allow_patterns=['*.json', '*.safetensors']))"
}

models() {
    local small large
    small=$(download $SMALL) large=$(download $LARGE)
    for type in f32 f16 q8_0; do convert 135M "$small" $type; done
    for format in fp16 int8; do export_to_openvino $format; done
    convert 1.7B "$large" f16
    [[ -f models/1.7B-Q4_K_M.gguf ]] ||
        llama.cpp/build/bin/llama-quantize models/1.7B-f16.gguf models/1.7B-Q4_K_M.gguf Q4_K_M
    for name in Qwen3.5-0.8B LFM2-8B-A1B-third; do
        shape $name
        cp "$small"/tokenizer*.json models/$name # the converter needs one
    done
    convert Qwen3.5-0.8B models/Qwen3.5-0.8B q8_0 --no-mtp
    convert LFM2-8B-A1B-third models/LFM2-8B-A1B-third q8_0
}

engines() {
    local scheduler='"enable_prefix_caching": true, "max_num_batched_tokens": 1024'
    local float32='"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"'
    for workload in mixed single shared-prefix long; do
        local flags=(--workload "$workload" --peer openvino --openvino-python openvino/bin/python)
        [[ $workload == single || $workload == long ]] && flags+=(--repeats 3)

        llama_cpp models/135M-f32.gguf ${SLOTS[$workload]} -ctk f32 -ctv f32
        bench "32-bits-$workload" "${flags[@]}" \
            --openvino-model models/openvino-fp16 --openvino-settings "{$scheduler, $float32}"

        llama_cpp models/135M-f16.gguf ${SLOTS[$workload]}
        ik_llama_cpp models/135M-f16.gguf ${IK_SLOTS[$workload]}
        bench "16-bits-$workload" "${flags[@]}" --dtype bfloat16 \
            --openvino-model models/openvino-fp16 --openvino-settings "{$scheduler, \"KV_CACHE_PRECISION\": \"f16\"}"

        llama_cpp models/135M-q8_0.gguf ${SLOTS[$workload]}
        ik_llama_cpp models/135M-q8_0.gguf ${IK_SLOTS[$workload]}
        bench "8-bits-$workload" "${flags[@]}" --quantization int8 \
            --openvino-model models/openvino-int8 --openvino-settings "{$scheduler}"
    done
    module plot results/benchmarks.png results/{32,16,8}-bits-{mixed,single,shared-prefix,long}.json
}

gguf() {
    local file=models/1.7B-Q4_K_M.gguf
    for workload in prompt eight single; do
        llama_cpp $file ${SLOTS[$workload]}
        ik_llama_cpp $file ${IK_SLOTS[$workload]}
        bench "gguf-$workload" -m $file --workload $workload --repeats 3
    done
}

accuracy() {
    for flags in "--dtype bfloat16" "--quantization int8" "openai-community/gpt2 --quantization int8"; do
        for tokens in 256 32; do
            echo "## verify $flags --max-tokens $tokens"
            minipaged verify $flags --max-tokens $tokens
        done
    done
    llama_cpp models/1.7B-Q4_K_M.gguf ${SLOTS[single]}
    module gguf_accuracy models/1.7B-Q4_K_M.gguf "$url" --max-tokens 32
    stop_servers
}

transformers() {
    local course
    course=$(mktemp -d)/course
    minipaged lessons "$course" >/dev/null
    bench my-engine --workload mixed --repeats 3 --my-engine "$course/my_engine" --peer hf-continuous
    bench my-engine-single --workload single --repeats 3 --my-engine "$course/my_engine" --peer hf-padded
    minipaged ladder
}

hybrids() {
    for name in Qwen3.5-0.8B LFM2-8B-A1B-third; do
        llama_cpp models/$name-q8_0.gguf ${SLOTS[single]}
        bench "$name-single" -m models/$name --quantization int8 --workload single --repeats 3
        llama_cpp models/$name-q8_0.gguf ${SLOTS[mixed]}
        bench "$name-mixed" -m models/$name --quantization int8 --workload mixed --requests 32
    done
}

memory() {
    module memory models/1.7B-Q4_K_M.gguf
    for name in Qwen3.5-0.8B LFM2-8B-A1B-third Gemma-3-1B Qwen3-30B-A3B-layer; do
        shape $name
        module memory models/$name
    done
    shape Gemma-4-E4B-attention
    module memory models/Gemma-4-E4B-attention --tokens 32000
}

serving() {
    serve http minipaged serve $SMALL
    bench http --workload mixed --repeats 3
    module replicas --repeats 1
    shape Qwen2.5-1.5B
    module chatting models/Qwen2.5-1.5B
    module startup --repeats 3
}

speculation() {
    local text=(--workload open-questions --workload edits)
    bench ngram "${text[@]}"
    bench ngram-sampled "${text[@]}" --temperature 0.7
    bench ngram-int8 "${text[@]}" --quantization int8
    llama_cpp models/1.7B-f16.gguf ${SLOTS[single]} --no-cache-prompt -md models/135M-q8_0.gguf \
        --spec-type ngram-simple,draft-simple --spec-draft-n-max 15 --spec-draft-p-min 0.7 \
        --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 15
    bench draft "${text[@]}" -m $LARGE --draft-model $SMALL
    module speculation_cost --repeats 1
}

constraints() {
    module constrained --repeats 3
    module tool_use
}

kernels() {
    module overhead
    module cpu_kernels --repeats 10
}

(($#)) || set -- $SECTIONS
for section; do
    [[ " $SECTIONS " == *" $section "* ]] || { echo "The sections are: $SECTIONS" >&2; exit 2; }
done
for section; do
    "$section" > >(tee "results/$section.txt")
done
