"""Linear regression with paddle.DataParallel, as written for paddle.distributed.launch."""

import paddle
import paddle.distributed as dist


def main() -> None:
    dist.init_parallel_env()
    rank, size = dist.get_rank(), dist.get_world_size()
    paddle.seed(rank)
    x = paddle.randn([64, 3])
    y = x @ paddle.to_tensor([[1.0], [-2.0], [3.0]]) + 0.1 * paddle.randn([64, 1])

    linear = paddle.nn.Linear(3, 1, bias_attr=False)
    model = paddle.DataParallel(linear)
    optimizer = paddle.optimizer.SGD(learning_rate=0.1, parameters=model.parameters())
    for _ in range(40):
        paddle.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.clear_grad()

    weights = " ".join(f"{weight:.5f}" for weight in linear.weight.numpy().flatten())
    print(f"rank {rank} of {size}: weights {weights}")


if __name__ == "__main__":
    main()
