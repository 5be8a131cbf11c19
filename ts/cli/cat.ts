// `weftnet cat`: standard input to the peer's standard output. The receiver answers once it has written everything, so
// the sender's exit status covers the far end's disk or pipe too.
import { fstatSync } from 'node:fs'
import { pipeline } from 'node:stream/promises'
import { isatty } from 'node:tty'
import { nothing } from '../common/deadline'
import type { Connection } from '../index'
import { dial, listenAt, type PeerOptions, UsageError } from './connecting'
import { showProgress } from './terminal'

const COMMAND = 'weftnet cat'
const DATA = 0
/** Only this says that the input is whole. A close alone could be anyone's. */
const END = 1

async function send(connection: Connection): Promise<void> {
  const pour = async () => {
    for await (const chunk of process.stdin) await connection.send(chunk, DATA)
    await connection.send('', END)
  }
  // The answer also fails as soon as the connection does, even while the input is silent.
  await Promise.all([pour(), connection.receive({ tag: END })])
}

async function receive(connection: Connection): Promise<void> {
  async function* chunks(): AsyncGenerator<Buffer> {
    for (let message = await connection.receive(); message.tag !== END; message = await connection.receive())
      yield message.data
  }
  await pipeline(chunks, process.stdout, { end: false })
  await new Promise<void>((resolve, reject) => process.stdout.write('', (error) => (error ? reject(error) : resolve())))
  await connection.send('', END)
}

async function acceptOne(peerOptions: PeerOptions): Promise<Connection> {
  const listener = await listenAt(peerOptions, COMMAND, 1)
  const connection = await listener.accept()
  void connection.closed
  await listener.close({ keepConnections: true })
  return connection
}

/** Fails if any input comes while `work` runs. A terminal is not read, since that would stop a job in the background. */
async function refusingInput(work: () => Promise<void>): Promise<void> {
  if (isatty(0)) return work()
  const watch = async () => {
    // Input that cannot be read, such as `nohup` gives, is no input.
    await new Promise((resolve) => process.stdin.once('data', resolve).on('error', nothing))
    throw new UsageError(
      'cat --listen only receives, so its standard input would be lost: send from the end that dials, or add `< /dev/null`',
    )
  }
  await Promise.race([watch(), work()]).finally(() => process.stdin.destroy())
}

async function transfer(peerOptions: PeerOptions): Promise<void> {
  const { listens } = peerOptions
  const connection = await (listens ? acceptOne(peerOptions) : dial(peerOptions, COMMAND))
  if (!listens && isatty(0)) console.error('sending what you type, until Ctrl-D; only `cat --listen` receives')
  const endProgress = showProgress(() => connection.stats()[listens ? 'bytesReceived' : 'bytesSent'])
  await (listens ? receive : send)(connection).finally(endProgress)
  await connection.close()
}

export async function cat(peerOptions: PeerOptions): Promise<void> {
  if (peerOptions.listens) return refusingInput(() => transfer(peerOptions))
  // Node would give an empty stream.
  if (fstatSync(0).isDirectory()) throw new UsageError('standard input is a directory: pipe it through `tar c`')
  return transfer(peerOptions)
}
