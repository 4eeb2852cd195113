"""The names that other trainers use, and what treadle has in their place.

This table gives both the error messages and docs/coming-from.md, which scripts/settings_reference.py writes.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Equivalent:
    keys: tuple[str, ...]
    """treadle's settings. If there is none, the note says what to do."""
    note: str
    """Any difference in meaning."""
    needs: tuple[str, ...]
    """Settings that mark the recipes for which this holds, beyond `keys`."""


def use(keys: str, note: str = "", needs: str = "") -> Equivalent:
    return Equivalent(tuple(keys.split()), note, tuple(needs.split()))


def nothing(note: str, needs: str = "") -> Equivalent:
    return use("", note, needs)


class Foreign:
    """One setting, under the names that each trainer gives it. A recipe gets the first equivalent that it has.

    TRL and axolotl also take the names of transformers, which are not repeated for them. Names under `other` are
    from older versions, or are common guesses.
    """

    def __init__(self, *equivalents: Equivalent, **names: str) -> None:
        self.equivalents = equivalents
        self.names = {trainer: spellings.split() for trainer, spellings in names.items()}

    @property
    def all_names(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.names.values() for name in names))


_TOTAL = "It is the global batch size: the batch size per device, times the accumulation steps, times the devices."
_IN_MEMORY = "--micro-rows sets how many sequences a device holds at once, and is chosen for you."

MODEL_AND_DATA = (
    Foreign(use("init"), TRL="model_name_or_path", axolotl="base_model", nanoGPT="init_from", other="model model_name"),
    Foreign(use("init", "Add the revision to the name, as in org/model@v1."), TRL="model_revision"),
    Foreign(
        nothing("Name a TOML or JSON file in place of the recipe, as in `treadle train run.toml`. YAML is not read."),
        TRL="config",
    ),
    Foreign(use("tokenizer"), axolotl="tokenizer_config", other="tokenizer_name tokenizer_name_or_path"),
    Foreign(
        nothing("Leave it out: the model's class and its tokenizer's come from their files."),
        axolotl="model_type tokenizer_type",
    ),
    Foreign(
        use("data", "It takes files, folders, globs and Hub datasets, and detects their format."),
        TRL="dataset_name",
        axolotl="datasets pretraining_dataset",
        nanoGPT="dataset",
        other="train_file train_dataset data_files data_path",
    ),
    Foreign(use("eval_data"), axolotl="test_datasets", other="validation_file eval_dataset val_data"),
    Foreign(use("data_config"), TRL="dataset_config", other="dataset_config_name"),
    Foreign(use("data_split"), TRL="dataset_train_split"),
    Foreign(use("eval_split"), TRL="dataset_test_split"),
    Foreign(use("holdout", "It is a fraction, never a count."), axolotl="val_set_size"),
    Foreign(use("limit", "It counts the records of each source."), other="max_train_samples max_samples"),
    Foreign(use("columns", "Write text=NAME. The usual names are detected."), TRL="dataset_text_field"),
    Foreign(
        use("template", "It takes a Jinja file, not a template's name. By default the model's own template is used."),
        TRL="chat_template_path",
        axolotl="chat_template chat_template_jinja",
    ),
    Foreign(
        nothing(
            "Leave it out: the end token comes from the tokenizer and the chat template, and no pad token is needed."
        ),
        TRL="eos_token pad_token",
    ),
    Foreign(use("template_kwargs"), TRL="chat_template_kwargs"),
    Foreign(
        use("max_example_len", "A longer example is dropped and counted, never truncated."),
        use("seq_len"),
        TRL="max_length",
        axolotl="sequence_len",
        nanochat="max_seq_len",
        nanoGPT="block_size",
        other="max_seq_length sequence_length max_prompt_length",
    ),
    Foreign(
        nothing("Leave it out: examples are always packed, and in fine-tuning they cannot attend to each other."),
        TRL="packing packing_strategy eval_packing padding_free pad_to_multiple_of",
        axolotl="sample_packing eval_sample_packing pad_to_sequence_len",
        other="group_by_length",
    ),
    Foreign(
        nothing("Leave it out: fine-tuning always computes the loss on the assistant's turns alone."),
        TRL="assistant_only_loss completion_only_loss",
        axolotl="train_on_inputs",
    ),
    Foreign(
        nothing("Leave it out: the data is tokenized once, cached, and read from the cache without worker processes."),
        transformers="dataloader_num_workers dataloader_pin_memory remove_unused_columns",
        TRL="dataset_num_proc",
        axolotl="dataset_prepared_path",
    ),
)

LENGTH_AND_BATCH = (
    Foreign(use("epochs"), transformers="num_train_epochs", axolotl="num_epochs", nanochat="num_epochs"),
    Foreign(use("steps"), transformers="max_steps", nanoGPT="max_iters"),
    Foreign(
        use("updates", "That is its meaning in TRL. For the length of the run, use --steps."),
        use("steps"),
        TRL="num_iterations",
        nanochat="num_iterations",
    ),
    Foreign(
        use("budget", "It leaves out the FLOPs of the output head."),
        use("tokens", "Give the number of training tokens. `treadle plan` shows the parameters and the FLOPs."),
        nanochat="target_flops target_param_data_ratio",
    ),
    Foreign(
        use("batch_rows", f"{_TOTAL} It counts prompts, not completions.", needs="group_size"),
        use("batch_rows", f"{_TOTAL} It counts pairs, or for KTO replies.", needs="beta"),
        use("batch_rows", f"{_TOTAL} It counts groups of records.", needs="writer_rank"),
        use("batch_rows", f"{_TOTAL} It counts packed sequences, and each may hold several examples. {_IN_MEMORY}"),
        transformers="per_device_train_batch_size",
        axolotl="batch_size",
        nanoGPT="batch_size",
        other="train_batch_size global_batch_size",
    ),
    Foreign(
        use("micro_rows", "It only affects memory and speed, and is chosen for you. The batch size is --batch-rows."),
        axolotl="micro_batch_size",
        nanochat="device_batch_size",
    ),
    Foreign(
        use("batch_rows", f"{_TOTAL} Gradient accumulation is worked out from it and --micro-rows."),
        transformers="gradient_accumulation_steps",
        nanoGPT="gradient_accumulation_steps",
        other="grad_accum grad_accum_steps",
    ),
    Foreign(
        use("batch_rows", "It counts sequences, not tokens: divide by --seq-len."),
        nanochat="total_batch_size",
    ),
)

OPTIMIZER = (
    Foreign(
        use("optim.lr", needs="template"),
        use("optim.lr", "If --optim.name is a kind of Muon, it needs a far higher rate than AdamW does."),
        transformers="learning_rate",
        nanochat="matrix_lr",
        nanoGPT="learning_rate",
        other="lr",
    ),
    Foreign(use("optim.embed_lr"), nanochat="embedding_lr"),
    Foreign(use("optim.head_lr"), nanochat="unembedding_lr"),
    Foreign(use("optim.adam_lr", "It also applies to norms and biases."), nanochat="scalar_lr"),
    Foreign(
        use("optim.name", "Choose adamw, muon, muonh or adamh. There is no 8-bit or paged optimizer."),
        transformers="optim",
        axolotl="optimizer",
    ),
    Foreign(use("optim.weight_decay"), transformers="weight_decay", nanochat="weight_decay", nanoGPT="weight_decay"),
    Foreign(use("optim.beta1"), transformers="adam_beta1", nanoGPT="beta1"),
    Foreign(use("optim.beta2"), transformers="adam_beta2", nanoGPT="beta2"),
    Foreign(use("optim.eps"), transformers="adam_epsilon"),
    Foreign(use("optim.clip", "None turns clipping off."), transformers="max_grad_norm", nanoGPT="grad_clip"),
    Foreign(
        use("schedule.decay", "Choose cosine or linear. The rate ends at --schedule.floor; 1 keeps it constant."),
        transformers="lr_scheduler_type",
        axolotl="lr_scheduler",
        nanoGPT="decay_lr",
    ),
    Foreign(
        use("schedule.warmup_steps", "For a fraction of the run, use --schedule.warmup-fraction."),
        transformers="warmup_steps",
        nanochat="warmup_steps",
        nanoGPT="warmup_iters",
    ),
    Foreign(use("schedule.warmup_fraction"), axolotl="warmup_ratio"),
    Foreign(use("schedule.decay_fraction"), nanochat="warmdown_ratio"),
    Foreign(
        use("schedule.decay_steps", "It counts back from the end of the run, where the decay always ends."),
        nanoGPT="lr_decay_iters",
    ),
    Foreign(
        use("schedule.floor", "It is a fraction of the peak learning rate."),
        axolotl="cosine_min_lr_ratio",
        nanochat="final_lr_frac",
        nanoGPT="min_lr",
    ),
    Foreign(use("label_smoothing"), transformers="label_smoothing_factor"),
    Foreign(use("balance_weight"), TRL="router_aux_loss_coef"),
    Foreign(nothing("treadle has no NEFTune. Leave it out."), transformers="neftune_noise_alpha"),
)

LORA = (
    Foreign(
        use("adapter.rank", "Giving a rank turns LoRA on."),
        use("writer_rank"),
        TRL="lora_r use_peft",
        PEFT="r",
        axolotl="lora_r adapter",
        other="lora lora_rank",
    ),
    Foreign(use("adapter.alpha"), use("writer_alpha"), TRL="lora_alpha", PEFT="lora_alpha", axolotl="lora_alpha"),
    Foreign(
        use("adapter.targets", "By default, LoRA adapts the linear layers of all blocks."),
        TRL="lora_target_modules",
        PEFT="target_modules",
        axolotl="lora_target_modules lora_target_linear",
    ),
    Foreign(
        use("adapter.tokens", "It trains the embeddings of some tokens, not whole modules."),
        TRL="lora_modules_to_save",
        PEFT="modules_to_save trainable_token_indices",
        axolotl="lora_modules_to_save",
    ),
    Foreign(
        nothing("treadle trains plain LoRA, without dropout, DoRA or rsLoRA. Leave it out."),
        TRL="lora_dropout use_dora use_rslora",
        PEFT="lora_dropout use_dora use_rslora",
        axolotl="lora_dropout peft_use_dora peft_use_rslora",
    ),
    Foreign(
        use("init", "Give it the adapter, and the same --adapter.rank to go on training it.", needs="adapter.rank"),
        axolotl="lora_model_dir",
    ),
    Foreign(
        use("quantize", "For QLoRA, give it nf4, along with --adapter.rank. There is no 8-bit mode."),
        TRL="load_in_4bit load_in_8bit bnb_4bit_quant_type",
        axolotl="load_in_4bit load_in_8bit",
        other="qlora",
    ),
)

POST_TRAINING = (
    Foreign(
        use("loss", "DPO's usual sigmoid loss is called dpo.", needs="beta"),
        use("divisor surrogate", "The presets grpo, dr-grpo, dapo, gspo and cispo set both."),
        use("loss"),
        TRL="loss_type",
    ),
    Foreign(nothing("Name the method as the recipe, as in `treadle train dpo` or `treadle train grpo`."), axolotl="rl"),
    Foreign(
        use("beta"),
        use("kl_weight"),
        use("loss mix", "0 is the loss forward, 1 is reverse, and a value between them is the mix of jsd."),
        TRL="beta",
        axolotl="rl_beta orpo_alpha",
    ),
    Foreign(use("gamma", needs="beta"), TRL="simpo_gamma", axolotl="simpo_gamma"),
    Foreign(use("nll_weight"), TRL="cpo_alpha", axolotl="cpo_alpha rpo_alpha"),
    Foreign(use("good_weight"), TRL="desirable_weight", axolotl="kto_desirable_weight"),
    Foreign(use("bad_weight"), TRL="undesirable_weight", axolotl="kto_undesirable_weight"),
    Foreign(use("centre"), TRL="center_rewards_coefficient"),
    Foreign(use("reference"), other="ref_model ref_model_name_or_path"),
    Foreign(
        nothing(
            "Leave it out: the reference model's log-probabilities are computed ahead wherever the loss allows it."
        ),
        TRL="precompute_ref_log_probs",
    ),
    Foreign(use("reward"), TRL="reward_funcs reward_model_name_or_path"),
    Foreign(use("group_size"), use("samples"), TRL="num_generations", nanochat="num_samples"),
    Foreign(use("batch_rows", needs="group_size"), nanochat="examples_per_step"),
    Foreign(use("max_tokens"), TRL="max_completion_length max_new_tokens", nanochat="max_new_tokens"),
    Foreign(use("clip_low"), TRL="epsilon"),
    Foreign(use("clip_high"), TRL="epsilon_high"),
    Foreign(use("scale", "TRL's batch is called step.", needs="group_size"), TRL="scale_rewards"),
    Foreign(use("surrogate", "Give it sequence for GSPO."), TRL="importance_sampling_level"),
    Foreign(use("mask_truncated"), TRL="mask_truncated_completions"),
    Foreign(
        nothing("Leave it out: treadle samples from the model that it trains, without vLLM."),
        TRL="use_vllm vllm_mode vllm_gpu_memory_utilization",
    ),
    Foreign(use("teacher"), TRL="teacher_model_name_or_path"),
    Foreign(use("on_policy", "It is on or off, never a fraction of the steps."), TRL="lmbda"),
)

ARCHITECTURE = (
    Foreign(
        use("model.depth", "The hidden size and the number of heads follow from it."),
        use("model.num_hidden_layers", "It does not change the hidden size."),
        nanochat="depth",
        nanoGPT="n_layer",
    ),
    Foreign(use("model.hidden_size", "Give the width itself."), nanochat="aspect_ratio", nanoGPT="n_embd"),
    Foreign(use("model.num_attention_heads"), nanoGPT="n_head"),
    Foreign(use("model.head_dim"), nanochat="head_dim"),
    Foreign(
        use("model.sliding_window model.full_attention_layers"),
        use("model.sliding_window model.long_every"),
        nanochat="window_pattern",
    ),
    Foreign(
        use("model.residual_dropout model.attention_dropout model.embed_dropout"),
        use("model.dropout"),
        nanoGPT="dropout",
    ),
    Foreign(
        use("model.qkv_bias model.out_bias model.mlp_bias", "LayerNorm always has a bias, and RMSNorm never."),
        nanoGPT="bias",
    ),
)

SAVING_AND_LOGGING = (
    Foreign(use("out"), transformers="output_dir", nanochat="model_tag", nanoGPT="out_dir"),
    Foreign(
        nothing("Run the same command again, and it resumes. To branch from an earlier checkpoint, use --from."),
        transformers="resume_from_checkpoint",
        nanochat="resume_from_step",
        other="resume",
    ),
    Foreign(
        nothing("treadle never overwrites a run. Give another --out, or delete the folder."),
        other="overwrite_output_dir",
    ),
    Foreign(
        use("save_every", "It counts steps."),
        transformers="save_steps save_strategy",
        axolotl="saves_per_epoch",
        nanoGPT="always_save_checkpoint",
    ),
    Foreign(use("keep_last"), transformers="save_total_limit"),
    Foreign(
        use("eval_every", "It counts steps."),
        transformers="eval_steps eval_strategy",
        axolotl="evals_per_epoch",
        nanoGPT="eval_interval",
        other="evaluation_strategy",
    ),
    Foreign(use("eval_rows", "It counts sequences."), nanochat="eval_tokens", nanoGPT="eval_iters"),
    Foreign(
        nothing("Leave it out: a run always trains and evaluates, and chooses the batch size of evaluation itself."),
        transformers="do_train do_eval per_device_eval_batch_size",
    ),
    Foreign(use("keep_best"), transformers="load_best_model_at_end"),
    Foreign(
        use("best", "treadle knows for each metric whether higher is better."),
        transformers="metric_for_best_model greater_is_better",
    ),
    Foreign(use("patience"), axolotl="early_stopping_patience"),
    Foreign(use("log_every"), transformers="logging_steps logging_strategy", nanoGPT="log_interval"),
    Foreign(
        use("wandb.project", "Naming a project turns W&B on. For TensorBoard, use --tensorboard."),
        transformers="report_to",
        axolotl="wandb_project",
        nanoGPT="wandb_log wandb_project",
    ),
    Foreign(use("wandb.entity"), axolotl="wandb_entity"),
    Foreign(
        use("out", "A run is named after its folder, in W&B too."),
        transformers="run_name",
        axolotl="wandb_name",
        nanochat="run",
        nanoGPT="wandb_run_name",
    ),
    Foreign(use("tensorboard"), axolotl="use_tensorboard", other="logging_dir"),
    Foreign(use("push_to", "It takes the repository's name."), transformers="push_to_hub hub_model_id"),
    Foreign(
        nothing("Leave it out: the token comes from `hf auth login` or HF_TOKEN, and a new repository is private."),
        transformers="hub_token hub_private_repo",
    ),
)

HARDWARE = (
    Foreign(
        use("precision", "Choose fp32, bf16 or fp16. A GPU uses bf16 by default if it can."),
        transformers="bf16 fp16 tf32",
        TRL="dtype",
        nanoGPT="dtype",
        other="torch_dtype mixed_precision",
    ),
    Foreign(nothing("treadle has no FP8 training. Leave it out."), nanochat="fp8"),
    Foreign(
        use("recompute", "Give it all to turn it on. By default it is on only if a sequence would not fit in memory."),
        transformers="gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing",
    ),
    Foreign(use("compile"), transformers="torch_compile"),
    Foreign(
        use("attention", "By default the fastest kernel that works is used, so you can leave it out."),
        TRL="attn_implementation",
        axolotl="flash_attention attn_implementation",
    ),
    Foreign(
        nothing("Leave it out: treadle's loss is already chunked, and never holds all the logits."),
        transformers="use_liger_kernel",
    ),
    Foreign(use("device"), transformers="use_cpu", nanochat="device_type"),
    Foreign(use("ranks"), other="nproc_per_node num_processes num_gpus gpus"),
    Foreign(
        use("layout.shard", "Give it the number of devices to shard over. For CPU offloading, add --optim.offload."),
        transformers="fsdp fsdp_config deepspeed",
    ),
)

TOPICS = {
    "Model and data": MODEL_AND_DATA,
    "Length and batch size": LENGTH_AND_BATCH,
    "Optimizer and schedule": OPTIMIZER,
    "LoRA": LORA,
    "Preferences, RL and distillation": POST_TRAINING,
    "Architecture": ARCHITECTURE,
    "Saving, evaluation and logging": SAVING_AND_LOGGING,
    "Hardware": HARDWARE,
}
SETTINGS = tuple(entry for entries in TOPICS.values() for entry in entries)

COMMANDS = {
    "train chat": ("trl sft", "axolotl train", "scripts.chat_sft"),
    "train dpo": ("trl dpo",),
    "train kto": ("trl kto",),
    "train reward": ("trl reward",),
    "train grpo": ("trl grpo",),
    "train rl": ("scripts.chat_rl",),
    "train distill": ("trl distillation",),
    "train dense": ("scripts.base_train",),
    "data prepare": ("axolotl preprocess", "scripts.tok_train"),
    "export": ("axolotl merge-lora", "axolotl merge-sharded-fsdp-weights"),
    "chat": ("axolotl inference", "scripts.chat_cli"),
    "eval": ("axolotl evaluate", "scripts.base_eval", "scripts.chat_eval"),
    "harness": ("axolotl lm-eval",),
}
"""For each of treadle's commands, those of TRL, axolotl and nanochat that do the same job."""

GUESSED_COMMANDS = {
    "pretrain": "train dense",
    "finetune": "train chat",
    "lora": "train chat --adapter.rank 16",
    "qlora": "train chat --adapter.rank 16 --quantize nf4",
    "generate": "sample",
    "merge": "export",
}
"""Common words that a newcomer tries as a command or a recipe, and the command that does the job."""
