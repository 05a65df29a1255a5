"""Usage: frameworks.py JOB

A short, seeded job in a real framework, under whichever allocator PyTorch has. The models have
random weights, so nothing is downloaded. Prints a line of JSON with the results.
"""

import hashlib
import json
import os
import sys
import tempfile

os.environ |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_SOCKET_IFNAME": "lo"}
os.environ["HF_HUB_OFFLINE"] = "1"

import torch

VOCABULARY, STEPS, BATCH = 4096, 12, 16


def llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        attn_implementation="eager",  # the fused kernels' gradients differ from run to run
        eos_token_id=None,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config)


def batches(count=STEPS):
    """Their lengths vary, so the cache that one step leaves does not suit the next."""
    lengths = torch.randint(64, 384, (count,)).tolist()
    return [torch.randint(1, VOCABULARY, (BATCH, length)) for length in lengths]


def digest(tensors):
    summed = hashlib.sha256()
    for tensor in tensors:
        summed.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy())
    return summed.hexdigest()


def trainer(folder):
    import peft
    import transformers

    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], lora_dropout=0.1)
    model = peft.get_peft_model(llama(), lora)
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        bf16=True,
        logging_steps=1,
        save_steps=3,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    job = transformers.Trainer(
        model,
        arguments,
        train_dataset=batches(),
        data_collator=lambda rows: {"input_ids": rows[0], "labels": rows[0]},
    )
    job.train()
    losses = [entry["loss"] for entry in job.state.log_history if "loss" in entry]
    return {"losses": losses, "weights": digest(model.parameters())}


def generate(_):
    model = llama().to("cuda", torch.bfloat16).eval()
    # Not the offloaded cache, whose stream races with the model's under any allocator.
    ways = [{}, {"do_sample": True}, {"num_beams": 3}, {"repetition_penalty": 1.3}]
    results = []
    for prompt, way in zip(batches(len(ways)), ways, strict=True):
        made = model.generate(
            prompt.cuda(),
            max_new_tokens=24,
            output_logits=True,
            return_dict_in_generate=True,
            **way,
        )
        results.append([made.sequences[0, -24:].tolist(), digest(made.logits)])
    return results


def fsdp2(folder):
    from torch import distributed
    from torch.distributed import fsdp

    distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
    model = llama().cuda()
    precision = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for part in (*model.model.layers, model):
        fsdp.fully_shard(part, mp_policy=precision, reshard_after_forward=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for tokens in batches():
        tokens = tokens.cuda()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    weights = digest(parameter.full_tensor() for parameter in model.parameters())
    distributed.destroy_process_group()
    return {"losses": torch.stack(losses).tolist(), "weights": weights}


def lightning(folder):
    from lightning import LightningModule, Trainer
    from lightning.pytorch.plugins.environments import LightningEnvironment

    model, losses = llama(), []

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, tokens, _):
            loss = self.model(input_ids=tokens, labels=tokens).loss
            losses.append(loss.detach())
            return loss

        def validation_step(self, tokens, index):
            self.training_step(tokens, index)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-3)

    def loader(count):
        return torch.utils.data.DataLoader(
            batches(count), batch_size=None, num_workers=2, pin_memory=True
        )

    Trainer(
        accelerator="cuda",
        devices=1,
        precision="bf16-mixed",
        max_epochs=1,
        gradient_clip_val=1.0,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        plugins=[LightningEnvironment()],  # or it would start MPI to look for a cluster
    ).fit(Module(), loader(STEPS), loader(2))
    return {"losses": torch.stack(losses).tolist(), "weights": digest(model.parameters())}


def main():
    jobs = {job.__name__: job for job in (trainer, generate, fsdp2, lightning)}
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        results = jobs[sys.argv[1]](folder)
    print(
        json.dumps(
            {
                "allocator": torch.cuda.get_allocator_backend(),
                "results": results,
                "peak_live": torch.cuda.max_memory_allocated(),
                "peak_reserved": torch.cuda.max_memory_reserved(),
            }
        )
    )


if __name__ == "__main__":
    main()
