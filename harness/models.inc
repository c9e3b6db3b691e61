// The widths of real models, for every benchmark in C++ and in Python:
// name, hidden, queries, keys, intermediate; and with experts their number, the choices, and whether they are gpt-oss's.
{"llama-8b", 4096, 4096, 1024, 14336},
{"llama-70b", 8192, 8192, 1024, 28672},
{"llama-1b", 2048, 2048, 512, 8192},
{"llama-3b", 3072, 3072, 1024, 8192},
{"qwen-4b", 2560, 4096, 1024, 9728},
{"qwen-7b", 3584, 3584, 512, 18944},
{"mistral-24b", 5120, 4096, 1024, 32768},
{"gemma-27b", 5376, 4096, 2048, 21504},
{"qwen3-30b-a3b", 2048, 4096, 512, 768, 128, 8},
{"mixtral-8x7b", 4096, 4096, 1024, 14336, 8, 2},
{"gpt-oss-20b", 2880, 4096, 512, 2880, 32, 4, true},
