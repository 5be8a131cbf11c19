// `weftnet check`: a self-test between two hosts. Each data path runs from each end in turn, on a connection of its own, so
// that one failure spoils no other result. A control connection carries what each end is to do, and what it has seen.
import { release } from 'node:os'
import { nameOf } from '../common/address'
import { printable } from '../common/printable'
import type { Connection, Listener } from '../index'
import { DATA_PATHS, type Measured } from './check-paths'
import { dial, listenAt, type PeerOptions, UsageError } from './connecting'
import { describeHost, hostLines } from './host-info'
import { formatBytes } from './terminal'

const COMMAND = 'weftnet check'
const MOST_SECONDS = 3600
/** How long a run may take beyond its share, to connect and to drain. */
const GRACE_MS = 20_000

export interface Settings {
  seconds: number
  asJson: boolean
  once: boolean
}

interface Order {
  path: string
  /** The end that sends, writes or reads. */
  from: 'dialler' | 'listener'
  seconds: number
}

/** What one end has seen of a run. */
interface Outcome {
  measured?: Measured
  received?: number
  sent?: number
  error?: string
}

type Run = Pick<Order, 'path' | 'from'> & Partial<Measured> & { failures: string[] }

const describeEnd = () => ({
  weftnet: require('../../package.json').version as string,
  node: process.version,
  kernel: `${release()} ${process.arch}`,
  ...describeHost(),
})
type End = ReturnType<typeof describeEnd>

const textOf = ({ message, code }: Error & { code?: string }): string => (code ? `${message} (${code})` : message)

const tell = (control: Connection, value: unknown): Promise<void> => control.send(JSON.stringify(value))

async function hear<T>(control: Connection, timeoutMs: number): Promise<T> {
  return JSON.parse(`${(await control.receive({ timeoutMs })).data}`)
}

/** Plays one end's part, up to a graceful close. It never rejects. */
async function play(
  opening: Promise<Connection>,
  { path, from, seconds }: Order,
  end: Order['from'],
): Promise<Outcome> {
  let connection: Connection | undefined
  const late = setTimeout(() => connection?.destroy(new Error('it did not finish in time')), seconds * 1000 + GRACE_MS)
  try {
    connection = await opening
    void connection.closed
    const dataPath = DATA_PATHS.get(path)
    if (!dataPath) throw new Error('this version of weftnet has no such check')
    let measured: Measured | undefined
    if (from === end) {
      const start = performance.now()
      const moved = await dataPath.source(connection, () => performance.now() - start < seconds * 1000)
      await connection.end()
      measured = { ...moved, seconds: (performance.now() - start) / 1000 }
    } else {
      await dataPath.sink(connection)
    }
    await connection.close()
    const { messagesSent: sent, messagesReceived: received } = connection.stats()
    return { ...(measured && { measured }), sent, received }
  } catch (error) {
    connection?.destroy()
    await connection?.closed
    return { error: textOf(error as Error) }
  } finally {
    clearTimeout(late)
  }
}

async function answer(control: Connection, listener: Listener): Promise<void> {
  const name = nameOf(control.remoteAddress)
  console.error(`${name}: checking over ${control.transport}`)
  await tell(control, describeEnd())
  for await (const { data } of control) {
    const order: Order = JSON.parse(`${data}`)
    if (!(order.seconds <= MOST_SECONDS)) throw new Error(`${name} has asked for a run that is too long`)
    const outcome = await play(listener.accept({ timeoutMs: GRACE_MS }), order, 'listener')
    if (outcome.error) console.error(printable(`${name}: ${order.path}: ${outcome.error}`))
    await tell(control, outcome)
  }
  await control.close()
  console.error(`${name}: done; its end has the report`)
}

async function serve(peerOptions: PeerOptions, once: boolean): Promise<void> {
  const listener = await listenAt(peerOptions, COMMAND, 2)
  do {
    const control = await listener.accept()
    void control.closed
    await answer(control, listener).catch((error: Error) => {
      control.destroy()
      console.error(`weftnet: ${printable(textOf(error))}`)
      process.exitCode = 1
    })
  } while (!once)
  await listener.close()
}

async function run(control: Connection, peerOptions: PeerOptions, order: Order): Promise<Run> {
  await tell(control, order)
  const opening = dial(peerOptions, COMMAND)
  const ours = await play(opening, order, 'dialler')
  const theirs = await hear<Outcome>(control, order.seconds * 1000 + 2 * GRACE_MS).catch(
    (error: Error): Outcome => ({ error: `no word from it: ${textOf(error)}` }),
  )
  const failures = [ours.error && `dialler: ${ours.error}`, theirs.error && `listener: ${theirs.error}`]
  const connection = await opening.catch(() => undefined)
  if (!ours.error && !theirs.error && (ours.sent !== theirs.received || theirs.sent !== ours.received))
    failures.push(`of ${ours.sent} and ${theirs.sent} messages, ${theirs.received} and ${ours.received} arrived`)
  if (connection && connection.transport !== control.transport) failures.push(`it ran over ${connection.transport}`)
  const measured = ours.measured ?? theirs.measured
  return {
    path: order.path,
    from: order.from,
    ...measured,
    failures: failures.filter((text): text is string => !!text),
  }
}

function lineOf({ path, from, failures, bytes = 0, messages = 0, seconds = 1, p50Us, p99Us }: Run): string {
  const speed = p50Us
    ? `median ${Number(p50Us).toFixed(1)} µs, p99 ${Number(p99Us).toFixed(1)} µs`
    : `${formatBytes(bytes / seconds)}/s, ${Math.round(messages / seconds).toLocaleString('en')} a second`
  const result = failures.length === 0 ? `ok      ${speed}` : `FAILED  ${failures.join('; ')}`
  return `  ${path.padEnd(24)} from the ${from.padEnd(9)} ${result}`
}

function endLines(name: string, end: End): string[] {
  const lines = Array.from(hostLines(end), (line) => `  ${line}`)
  return [`${name}: weftnet ${end.weftnet}, Node ${end.node}, Linux ${end.kernel}`, ...lines]
}

export async function check(peerOptions: PeerOptions, { seconds, asJson, once }: Settings): Promise<void> {
  if (peerOptions.listens) return serve(peerOptions, once)
  if (seconds > MOST_SECONDS) throw new UsageError(`--seconds must be at most ${MOST_SECONDS} for check`)
  const say = (...lines: string[]) => asJson || console.log(lines.map(printable).join('\n'))
  const [dialler, runs, failures] = [describeEnd(), [] as Run[], [] as string[]]
  let found: { listener: End; transport: string; rails: { remoteAddress: string; up: boolean }[] } | undefined
  let control: Connection | undefined
  say(...endLines('dialler', dialler))
  try {
    control = await dial(peerOptions, COMMAND)
    const rails = control.stats().rails.map(({ remoteAddress, up }) => ({ remoteAddress: nameOf(remoteAddress), up }))
    found = { listener: await hear<End>(control, GRACE_MS), transport: control.transport, rails }
    say(...endLines('listener', found.listener))
    say(`over ${control.transport}, on ${rails.length === 1 ? '1 rail' : `${rails.length} rails`}:`)
    failures.push(...rails.flatMap(({ up }, index) => (up ? [] : [`rail ${index} is down`])))
    for (const path of DATA_PATHS.keys()) {
      for (const from of ['dialler', 'listener'] as const) {
        const result = await run(control, peerOptions, { path, from, seconds: seconds / (2 * DATA_PATHS.size) })
        runs.push(result)
        failures.push(...result.failures.map((failure) => `${path}, from the ${from}: ${failure}`))
        say(lineOf(result))
      }
    }
    await control.close()
  } catch (error) {
    control?.destroy()
    // A mistyped address is no finding.
    if (!control && (error instanceof TypeError || error instanceof RangeError)) throw error
    failures.push(textOf(error as Error))
  }
  const hasPassed = failures.length === 0
  if (asJson) console.log(JSON.stringify({ hasPassed, failures, dialler, ...found, runs }))
  say(
    hasPassed ? `passed: every byte of ${runs.length} runs was right` : 'FAILED:',
    ...failures.map((text) => `  ${text}`),
  )
  process.exitCode = hasPassed ? 0 : 1
}
