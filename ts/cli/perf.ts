// `weftnet perf`: round trips of 64 bytes, then a one-way stream.
import { nameOf } from '../common/address'
import { printable } from '../common/printable'
import { allocate, type Connection } from '../index'
import { dial, listenAt, type PeerOptions } from './connecting'
import { formatBytes } from './terminal'

const COMMAND = 'weftnet perf'
const DISCARD = 0
const ECHO = 1
const LATENCY_BYTES = 64
const LATENCY_SECONDS = 1
/** From here on, sending from a Region beats packing. */
const ZERO_COPY_BYTES = 128 << 10
const ZERO_COPY_DEPTH = 4
const STALL_SECONDS = 15

export interface Settings {
  size: number
  seconds: number
  asJson: boolean
  once: boolean
}

async function answer(connection: Connection): Promise<void> {
  const name = nameOf(connection.remoteAddress)
  console.error(`${name}: measuring over ${connection.transport}`)
  connection.on('message', (data, tag) => tag === ECHO && connection.send(data, ECHO).catch(() => {}))
  const { error } = await connection.closed
  if (error) throw error
  console.error(`${name}: received ${formatBytes(connection.stats().bytesReceived)}`)
}

async function serve(peerOptions: PeerOptions, once: boolean): Promise<void> {
  const listener = await listenAt(peerOptions, COMMAND, 1)
  for await (const connection of listener) {
    if (once) return answer(connection).finally(() => listener.close())
    await answer(connection).catch((error: Error) => console.error(`weftnet: ${printable(error.message)}`))
  }
}

async function measureLatency(connection: Connection, seconds: number) {
  const [message, samples] = [Buffer.alloc(LATENCY_BYTES), [] as number[]]
  const end = performance.now() + seconds * 1000
  do {
    const start = performance.now()
    void connection.send(message, ECHO)
    await connection.receive()
    samples.push((performance.now() - start) * 1000)
  } while (performance.now() < end)
  samples.sort((a, b) => a - b)
  const at = (share: number) => samples[Math.floor((samples.length - 1) * share)]
  return {
    bytes: LATENCY_BYTES,
    roundTrips: samples.length,
    minUs: at(0),
    p50Us: at(0.5),
    p99Us: at(0.99),
    maxUs: at(1),
  }
}

function rate(bytes: number, size: number, seconds: number): string {
  const perSecond = bytes / seconds
  return `${formatBytes(perSecond).padStart(10)}/s ${((perSecond * 8) / 1e9).toFixed(2).padStart(7)} Gbit/s ${Math.round(
    perSecond / size,
  )
    .toLocaleString('en')
    .padStart(11)} messages/s`
}

async function measureBandwidth(connection: Connection, { size, seconds }: Settings, say: (line: string) => void) {
  const { data } = allocate(size)
  const start = performance.now()
  const elapsed = () => (performance.now() - start) / 1000
  let [messages, last] = [0, { at: 0, messages: 0 }]
  const ticker = setInterval(() => {
    const at = elapsed()
    say(
      `  ${last.at.toFixed(1).padStart(5)} to ${at.toFixed(1).padStart(5)} s ${rate((messages - last.messages) * size, size, at - last.at)}`,
    )
    last = { at, messages }
  }, 1000)
  const pour = async () => {
    while (elapsed() < seconds) {
      for (let burst = 0; burst < ZERO_COPY_BYTES; burst += Math.max(size, 64), messages++) {
        if (size >= ZERO_COPY_BYTES) await connection.sendZeroCopy(data)
        else if (!connection.trySend(data, DISCARD)) await connection.send(data, DISCARD)
      }
    }
  }
  await Promise.all(Array.from({ length: size >= ZERO_COPY_BYTES ? ZERO_COPY_DEPTH : 1 }, pour)).finally(() =>
    clearInterval(ticker),
  )
  await connection.flush()
  const taken = elapsed()
  say(`  total ${taken.toFixed(1).padStart(8)} s ${rate(messages * size, size, taken)}`)
  return {
    size,
    messages,
    seconds: taken,
    bytesPerSecond: (messages * size) / taken,
    messagesPerSecond: messages / taken,
  }
}

/** Gives up on a listener that lives, but neither answers nor reads. A deadline on each round trip would be measured too. */
function watchForStall(connection: Connection): void {
  let sentBefore = -1
  const timer = setInterval(() => {
    const { messagesSent, waitingFor } = connection.stats()
    if (messagesSent === sentBefore && waitingFor !== 'link')
      connection.destroy(new Error(`the listener has neither answered nor read for ${STALL_SECONDS} s`))
    sentBefore = messagesSent
  }, STALL_SECONDS * 1000)
  connection.on('close', () => clearInterval(timer))
}

export async function perf(peerOptions: PeerOptions, settings: Settings): Promise<void> {
  if (peerOptions.listens) return serve(peerOptions, settings.once)
  const connection = await dial(peerOptions, COMMAND)
  watchForStall(connection)
  const { remoteAddress, transport } = connection
  const say = settings.asJson ? () => {} : console.log
  say(`connected to ${nameOf(remoteAddress)} over ${transport}`)
  const latency = await measureLatency(connection, Math.min(LATENCY_SECONDS, settings.seconds))
  const [min, p50, p99, max] = [latency.minUs, latency.p50Us, latency.p99Us, latency.maxUs].map((time) =>
    time.toFixed(1),
  )
  say(`round trip of ${LATENCY_BYTES} bytes, in µs: min ${min}, median ${p50}, p99 ${p99}, max ${max}`)
  say(`stream of ${settings.size}-byte messages:`)
  const bandwidth = await measureBandwidth(connection, settings, say)
  await connection.close()
  if (settings.asJson) console.log(JSON.stringify({ remoteAddress, transport, latency, bandwidth }))
}
