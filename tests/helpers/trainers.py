"""Small runs of transformers' and TRL's trainers, which a test makes once unmodified and once on a pipeline.

As a script, this makes runs in the processes of a job: `trainers.py FOLDER RUN...`, with each run as JSON.
"""

import json
import math
import os
import random
import sys
from pathlib import Path

import datasets
import peft
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
import trl
from safetensors.torch import save_file

from stagewise.integrations.transformers import pipelined

WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(29))]
LORA = {"r": 2, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]}
T5_LORA = {"target_modules": ["q", "wo"], "task_type": "SEQ_2_SEQ_LM"}
_TIMES = ("runtime", "per_second", "step_time", "preparation_time")


def tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **names
    )


def llama(cls=transformers.AutoModelForCausalLM, seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
    ids = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return cls.from_config(
        transformers.LlamaConfig(
            architectures=["LlamaForCausalLM"], **sizes | ids | {"initializer_range": 0.2} | settings
        )
    )


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": len(WORDS)}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, eos_token_id=2, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def records(count, make):
    """`make` gets a function that returns a random text."""
    generator = random.Random(count)

    def text():
        return " " + " ".join(generator.choices(WORDS[3:], k=generator.randint(2, 7)))

    return datasets.Dataset.from_list([make(text) for _ in range(count)])


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**LORA | (T5_LORA if model.config.is_encoder_decoder else {})))


class Distilling(transformers.Trainer):
    """A user's trainer, with a teacher, a loss over the whole batch, weights read directly, and state of its own."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher, self.history, self.smoothed = llama(seed=5).eval(), [], 0.0
        self.model_accepts_loss_kwargs = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        with torch.no_grad():
            target = self.teacher.to(outputs.logits.device)(inputs["input_ids"]).logits.softmax(-1)
        weight = 0.1 * (1 + self.state.global_step)
        loss = outputs.loss + weight * F.kl_div(outputs.logits.log_softmax(-1), target, reduction="batchmean").sqrt()
        loss = loss + 0.01 * self.accelerator.unwrap_model(model).get_output_embeddings().weight.square().sum()
        self.smoothed = 0.5 * self.smoothed + self.accelerator.gather(loss.detach()).mean().item()
        self.history.append(self.smoothed)
        self.log({"smoothed": self.smoothed})
        return (loss, outputs) if return_outputs else loss


def accuracy(prediction):
    return {"accuracy": float((prediction.predictions.argmax(-1) == prediction.label_ids).mean())}


def _language(cls=transformers.Trainer):
    def make(text):
        tokens = ids(text())
        return {"input_ids": tokens, "labels": tokens}

    inputs = {"model": llama(), "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer())}
    return cls, transformers.TrainingArguments, {}, inputs, make


def _classifier():
    def make(text):
        tokens = ids(text())
        return {"input_ids": tokens, "labels": tokens[0] % 3}

    model = llama(transformers.AutoModelForSequenceClassification, num_labels=3)
    inputs = {"model": model, "processing_class": tokenizer(), "compute_metrics": accuracy}
    return transformers.Trainer, transformers.TrainingArguments, {}, inputs, make


def _seq2seq():
    inputs = {"model": t5(), "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer())}
    inputs["compute_metrics"] = lambda prediction: {"tokens": float(prediction.predictions.clip(0).sum())}
    settings = {"predict_with_generate": True, "generation_max_length": 5}
    make = lambda text: {"input_ids": ids(text()), "labels": ids(text())}  # noqa: E731
    return transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments, settings, inputs, make


def _sft():
    inputs = {"model": llama(), "processing_class": tokenizer()}
    return trl.SFTTrainer, trl.SFTConfig, {}, inputs, lambda text: {"prompt": text(), "completion": text()}


def _dpo():
    inputs = {"model": llama(), "ref_model": llama(seed=3), "processing_class": tokenizer()}
    make = lambda text: {"prompt": text(), "chosen": text(), "rejected": text()}  # noqa: E731
    return trl.DPOTrainer, trl.DPOConfig, {}, inputs, make


class Varying(trl.GRPOTrainer):
    """A pipeline samples other tokens than one process does, so the tests take the likeliest, and vary the last."""

    def _generate_single_turn(self, *args, **kwargs):
        completions, *rest = super()._generate_single_turn(*args, **kwargs)
        torch.manual_seed(self.state.global_step)  # sampling has used the generator that now shuffles the rows
        return [[*tokens[: 1 + place % 3], 3 + place] for place, tokens in enumerate(completions)], *rest


def reward(completion_ids, **_):
    return [float(sum(tokens) % 5) for tokens in completion_ids]


def _grpo():
    settings = {"num_generations": 2, "max_completion_length": 4, "top_k": 1, "beta": 0.1, "num_iterations": 2}
    inputs = {"model": llama(), "processing_class": tokenizer(), "reward_funcs": reward}
    return Varying, trl.GRPOConfig, settings, inputs, lambda text: {"prompt": text()}


KINDS = {
    "language": _language,
    "subclass": lambda: _language(Distilling),
    "classifier": _classifier,
    "seq2seq": _seq2seq,
    "sft": _sft,
    "dpo": _dpo,
    "grpo": _grpo,
}


def trainer_for(kind, folder, options=None, lora=False, by_name=False, inputs=None, cls=None, config=None, **settings):
    """With `options`, the trainer is pipelined. Its 22 rows end in a short batch and a short window."""
    torch.set_default_dtype(torch.float32)
    own_cls, own_config, own_settings, own_inputs, make = KINDS[kind]()
    cls, config = cls or own_cls, config or own_config
    if kind == "grpo" or by_name:  # TRL loads a reference model from the policy's folder
        saved = Path(folder, f"model-{os.getpid()}")
        own_inputs["model"].config.save_pretrained(saved)  # the model's own call writes only in process 0
        save_file(own_inputs["model"].state_dict(), saved / "model.safetensors")
        own_inputs["model"] = str(saved) if by_name else type(own_inputs["model"]).from_pretrained(saved)
    if lora or by_name:
        own_inputs.pop("ref_model", None)
    if lora and (by_name or kind in ("dpo", "grpo")):
        own_inputs["peft_config"] = peft.LoraConfig(**LORA)
    elif lora:
        own_inputs["model"] = with_lora(own_inputs["model"])
    defaults = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 4}
    defaults |= {"max_steps": 4, "learning_rate": 0.01, "adam_epsilon": 1e-3, "warmup_steps": 1, "weight_decay": 0.1}
    defaults |= {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "no"}
    defaults |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "max_grad_norm": 0.5}
    args = config(str(folder), **defaults | own_settings | settings)
    if options is not None:
        cls = pipelined(cls, **{"timeout": 60} | options)
    data = {"train_dataset": records(22, make), "eval_dataset": records(6, make)}
    torch.manual_seed(2)
    return cls(args=args, **own_inputs | data | (inputs or {}))


def outcome(trainer, resume=None):
    """Train, and return the weights and the logs."""
    trainer.train(resume_from_checkpoint=resume)
    weights = {name: tensor.cpu().clone() for name, tensor in trainer.model.state_dict().items()}
    logs = [{key: log[key] for key in log if not key.endswith(_TIMES)} for log in trainer.state.log_history]
    return weights, logs


def assert_same_outcome(got, expected, tolerance=2e-5):
    assert [sorted(log) for log in got[1]] == [sorted(log) for log in expected[1]]
    for got_log, expected_log in zip(got[1], expected[1], strict=True):
        assert got_log == pytest.approx(expected_log, rel=10 * tolerance, abs=tolerance, nan_ok=True)
    torch.testing.assert_close(got[0], expected[0], rtol=tolerance, atol=tolerance)
    assert any(math.isfinite(log.get("grad_norm", math.nan)) and log["grad_norm"] > 1e-3 for log in expected[1])


if __name__ == "__main__":
    for run in map(json.loads, sys.argv[2:]):
        name, resume = run.pop("name"), run.pop("resume", None)
        trainer = trainer_for(folder=Path(sys.argv[1], name), **run)
        result = outcome(trainer, resume)
        if run["options"] is not None:
            trainer.close_pipeline()
        torch.save(result, Path(sys.argv[1], f"{name}-{os.environ.get('RANK', 0)}.pt"))
