import pytest
import torch
from torch_geometric import nn, transforms
from torch_geometric.data import Data
from torch_geometric.datasets import KarateClub
from torch_geometric.loader import DataLoader


def graph(rng):
    x = torch.tensor(rng.standard_normal((12, 4), "float32"))
    return Data(x=x, edge_index=torch.tensor(rng.integers(12, size=(2, 30))))


def test_a_gcn_learns_the_karate_club(pytorch):
    data, model = KarateClub()[0], pytorch.copy_weights(nn.GCN(34, 8, 2, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        logits = model(data.x, data.edge_index)[data.train_mask]
        loss = torch.nn.functional.cross_entropy(logits, data.y[data.train_mask])
        loss.backward()
        optimizer.step()
        pytorch.check(loss)


@pytest.mark.parametrize("layer", [nn.GATConv, nn.SAGEConv], ids=["gat", "sage"])
def test_a_batch_of_graphs_from_a_worker(layer, pytorch, rng):
    graphs = [transforms.ToUndirected()(graph(rng)) for _ in range(3)]
    (batch,), conv = DataLoader(graphs, 3, num_workers=1), pytorch.copy_weights(layer(4, 3))
    nodes = conv(batch.x, batch.edge_index)
    pooled = nn.global_max_pool(nodes, batch.batch) + nn.MeanAggregation()(nodes, ptr=batch.ptr)
    pooled.square().sum().backward()
    pytorch.check([batch.to_dict(), pooled, [p.grad for p in conv.parameters()]])


def test_a_heterogeneous_layer(pytorch, rng):
    a, b, kinds = graph(rng), graph(rng), [("a", "to", "b"), ("b", "to", "a")]
    conv = pytorch.copy_weights(nn.HeteroConv({kind: nn.SAGEConv(4, 3) for kind in kinds}))
    pytorch.check(conv({"a": a.x, "b": b.x}, dict.fromkeys(kinds, a.edge_index)))
