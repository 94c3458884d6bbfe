"""AlexNet on DeepSpeed's API, in the manner of its tutorial. Each process then checks against the plain model."""

import argparse
import copy
import os

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class AlexNet(nn.Module):
    """With an eighth of the channels, and no dropout."""

    def __init__(self, classes):
        super().__init__()
        layers, before = [], 3
        for index, (channels, side) in enumerate([(8, 11), (24, 5), (48, 3), (32, 3), (32, 3)]):
            layers += [nn.Conv2d(before, channels, side, 1 if index else 4, min(side // 2, 2)), nn.ReLU(inplace=True)]
            layers += [] if index in (2, 3) else [nn.MaxPool2d(3, 2)]
            before = channels
        self.features, self.avgpool = nn.Sequential(*layers), nn.AdaptiveAvgPool2d(2)
        hidden = [layer for _ in range(2) for layer in (nn.Linear(128, 128), nn.ReLU(inplace=True))]
        self.classifier = nn.Sequential(*hidden, nn.Linear(128, classes))

    def forward(self, x):
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int, default=-1)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--backend", default="nccl")
    return deepspeed.add_config_arguments(parser).parse_args()


args = arguments()
assert args.deepspeed and args.local_rank == int(os.environ["LOCAL_RANK"])
deepspeed.init_distributed(dist_backend=args.backend)
deepspeed.runtime.utils.set_random_seed(3)
torch.set_default_dtype(torch.float64)
net, images = AlexNet(10), TensorDataset(torch.randn(24, 3, 64, 64), torch.randint(10, (24,)))
plain = copy.deepcopy(net)
layers = [*net.features, net.avgpool, lambda x: torch.flatten(x, 1), *net.classifier]
module = PipelineModule(layers=layers, loss_fn=nn.CrossEntropyLoss(), num_stages=2, partition_method="parameters")
trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
engine, _, _, _ = deepspeed.initialize(args=args, model=module, model_parameters=trained, training_data=images)
losses = [engine.train_batch() for _ in range(args.steps)]

optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, betas=(0.9, 0.99), weight_decay=0.05)
for loss, (x, labels) in zip(losses, deepspeed.utils.RepeatingLoader(DataLoader(images, 8)), strict=False):
    expected = nn.functional.cross_entropy(plain(x), labels)
    expected.backward()
    assert nn.utils.clip_grad_norm_(plain.parameters(), 0.1) > 0.1
    optimizer.step()
    optimizer.zero_grad()
    torch.testing.assert_close(loss, expected.float())
twins = dict(zip(net.parameters(), plain.parameters(), strict=True))
torch.testing.assert_close(trained, [twins[parameter] for parameter in trained])
print(f"stage {engine.stage_id} of {module.parts} matches after {engine.global_steps} steps\n", end="")
