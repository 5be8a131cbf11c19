// A parameter server and three workers fit 250,000 weights. Tensors travel beside the calls, unencoded.
import { fork } from 'node:child_process'
import { EventEmitter, once } from 'node:events'
import { lend, RpcClient, RpcServer } from 'weftnet'

const [WORKERS, STEPS, SIZE, RATE] = [3, 30, 250_000, 0.1]
const target = Float32Array.from({ length: SIZE }, (_, index) => Math.sin(index))

async function work(address) {
  const client = await RpcClient.connect(address)
  const gradient = new Float32Array(SIZE)
  for (let step = 0; step < STEPS; step++) {
    const { weights } = await client.call('pull', undefined, { idempotent: true })
    for (let index = 0; index < SIZE; index++) gradient[index] = weights[index] - target[index]
    // Lending spares a copy, but then the gradient must not change until it has been released.
    const lender = new EventEmitter()
    const lent = lend(gradient, () => lender.emit('released'))
    await Promise.all([once(lender, 'released'), client.call('push', { gradient: lent })])
  }
  await client.close()
}

async function serve() {
  const weights = new Float32Array(SIZE)
  let version = 0
  const server = await RpcServer.listen('127.0.0.1:0', {
    // A reply is taken as it stands, so a later push cannot tear it.
    pull: () => ({ version, weights }),
    push({ gradient }) {
      for (let index = 0; index < SIZE; index++) weights[index] -= RATE * gradient[index]
      return ++version
    },
  })
  const workers = Array.from({ length: WORKERS }, () => fork(process.argv[1], [`${server.address}`]))
  await Promise.all(workers.map((worker) => once(worker, 'exit')))
  await server.close()
  if (weights.some((weight, index) => Math.abs(weight - target[index]) > 0.01)) throw new Error('it has not converged')
  console.log(`fitted ${SIZE} weights in ${version} updates`)
}

await (process.argv[2] ? work(process.argv[2]) : serve())
