// `weftnet probe ADDRESS` and `weftnet info ADDRESS`: what is at an address, and whether it is ready.
import { nothing } from '../common/deadline'
import { printable } from '../common/printable'
import { RpcClient, Subscriber, type WeftError } from '../index'
import { dialOptions, explain, type PeerOptions } from './connecting'
import { formatJson } from './json'
import { formatBytes, printLines } from './terminal'

/** A listener that refuses a caller says what it is. */
async function dialEither(peerOptions: PeerOptions): Promise<RpcClient | Subscriber> {
  const [{ addresses, secret }, options] = [peerOptions, dialOptions(peerOptions)]
  return RpcClient.connect(addresses, options)
    .catch((error: WeftError) =>
      error.message.endsWith('has dialled a Publisher')
        ? Subscriber.connect(addresses, options)
        : Promise.reject(error),
    )
    .catch((error: WeftError) => {
      throw explain(error, secret)
    })
}

const isReady = (end: RpcClient | Subscriber): boolean =>
  end instanceof Subscriber || end.stats().servers.some((server) => server.isReady)

/** A goodbye keeps the peer from counting a failed connection, but the answer does not depend on it. */
const leave = (end: RpcClient | Subscriber): Promise<void> => end.close({ timeoutMs: 100 }).catch(nothing)

export async function probe(peerOptions: PeerOptions): Promise<void> {
  const end = await dialEither(peerOptions)
  const wasReady = isReady(end)
  await leave(end)
  if (!wasReady) throw new Error(`${peerOptions.addresses[0]}: the server says that it is not ready`)
  console.log('ready')
}

async function describeServer(client: RpcClient, asJson: boolean): Promise<string[]> {
  const [methods, ready] = [RpcClient.methodsAt(client), isReady(client)]
  if (asJson) return [formatJson({ kind: 'server', ready, methods })]
  console.error(`a server that is ${ready ? 'ready' : 'not ready'}, with ${methods.length} methods`)
  return methods.map(printable)
}

async function describePublisher(subscriber: Subscriber, asJson: boolean): Promise<string[]> {
  const retained = await Subscriber.retainedAt(subscriber)
  if (asJson) return [formatJson({ kind: 'publisher', retained })]
  console.error(`a publisher with ${retained.length} retained topics`)
  return retained.map(({ topic, byteLength }) => `${printable(`${topic}`)}\t${formatBytes(byteLength)}`)
}

export async function peerInfo(peerOptions: PeerOptions, asJson: boolean): Promise<void> {
  const end = await dialEither(peerOptions)
  // Losing the connection fails what waits for it.
  peerOptions.signal?.addEventListener('abort', () => void end.close({ timeoutMs: 0 }))
  const lines = await (end instanceof Subscriber ? describePublisher(end, asJson) : describeServer(end, asJson))
  await leave(end)
  await printLines(lines)
}
