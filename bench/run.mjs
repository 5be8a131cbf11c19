// Runs every peer in turn, round after round, so that drift hits them all. Writes a table, JSON and plots.
//
// A peer's `serve` end prints its port, then a JSON line of its CPU time and memory, and lives until its input ends. Its
// `call` end prints one JSON line with the measurement.
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { mkdirSync, writeFileSync } from 'node:fs'
import { availableParallelism, cpus } from 'node:os'
import { createInterface } from 'node:readline'
import { fileURLToPath } from 'node:url'
import { Worker } from 'node:worker_threads'
import { fabricInfo } from 'weftnet'
import { readOptions, refuse } from './options.mjs'
import { measurePattern, PATTERN_TESTS, runsPattern } from './patterns.mjs'
import { formatSize, plot } from './plot.mjs'

const at = (path) => fileURLToPath(new URL(path, import.meta.url))
const inNode = (name) => () => ['node', at('peers/node.mjs'), name]
const inRust = (style) => () => [at('../target/release/weftnet-bench'), style]
/** Any other provider is connectionless. */
const BARE_PROGRAMS = { tcp: 'fabric', verbs: 'fabric', net: 'fabric', shm: 'ring' }
/** Each gives its command for a provider. The default ones come first, to get the plots' clearest colours. */
const PEERS = {
  weftnet: inNode('weftnet'),
  'weftnet-zero-copy': inNode('weftnet-zero-copy'),
  'weftnet-rust': inRust('each'),
  'weftnet-rust-many': inRust('many'),
  'weftnet-endpoint': inRust('endpoint'),
  'net-batched': inNode('net-batched'),
  zeromq: inNode('zeromq'),
  'bare-c': (provider) => [at(`../target/release/bare-${BARE_PROGRAMS[provider] ?? 'rdm'}`)],
  'weftnet-await': inNode('weftnet-await'),
  'weftnet-tls': inNode('weftnet-tls'),
  net: inNode('net'),
  'tls-batched': inNode('tls-batched'),
}
/** What the other peers run on beside shared memory. */
const BESIDE_SHM = { net: 'Unix', 'net-batched': 'Unix', 'tls-batched': 'Unix', zeromq: 'Unix', 'bare-c': 'ring' }
const labelOf = (peer, provider) => (provider === 'shm' && peer in BESIDE_SHM ? `${peer}, ${BESIDE_SHM[peer]}` : peer)
/** Sending from a Region is for streams of large messages, and batch calls for streams of small ones. */
const ONLY_STREAMS = { 'weftnet-zero-copy': (size) => size >= 65536, 'weftnet-rust-many': (size) => size < 65536 }
/** The C programs never sleep, so they are no reference for these. */
const WAKING_TESTS = ['paced', 'crowded']

/** The peers that use a connectionless provider, and the traffic at which they are compared there by default. */
const ON_ANY_PROVIDER = /^(weftnet|bare-c)/
const isDefaultOnConnectionless = (test, size) => (test === 'stream' ? size === 65536 : test === 'rtt' && size === 64)

/** The `endpoint` layer has no other transport, its peer never sleeps, and a pool's buffer holds 4 MiB at most. */
const runsEndpoint = (provider, test, size) =>
  BARE_PROGRAMS[provider] === 'fabric' && !WAKING_TESTS.includes(test) && size <= 4 << 20

/** One thread sends a message and then reads it, so the message has to fit the window. */
const runsThreads = (provider, peer, size) =>
  peer === 'weftnet-rust' && ['tcp', 'shm'].includes(provider) && size <= 1 << 20

function applies({ provider, peer }, test, size) {
  if (test === 'threads') return runsThreads(provider, peer, size)
  const isConnectionless = !(provider in BARE_PROGRAMS)
  if (isConnectionless && !ON_ANY_PROVIDER.test(peer)) return false
  if (isConnectionless && !options.hasNamedProviders && !isDefaultOnConnectionless(test, size)) return false
  if (test in PATTERN_TESTS) return runsPattern({ provider, peer }, test)
  if (!(peer in PEERS)) return false
  if (peer === 'weftnet-endpoint') return runsEndpoint(provider, test, size)
  if (peer in ONLY_STREAMS) return test === 'stream' && ONLY_STREAMS[peer](size)
  return peer !== 'bare-c' || !WAKING_TESTS.includes(test)
}

const options = readOptions([...Object.keys(PEERS), 'weftnet-middleware', 'grpc', 'nats'])
const { peers, tests, provider: providers } = options
const settings = providers.flatMap((provider) => peers.map((peer) => ({ provider, peer })))
const sizesOf = (test) => (['rtt', 'stream', 'threads'].includes(test) ? options.sizes : options['request-sizes'])
if (!tests.some((test) => sizesOf(test).some((size) => settings.some((setting) => applies(setting, test, size)))))
  refuse(
    'nothing to run: weftnet-zero-copy is for streams of 64 KiB or more, weftnet-rust-many for smaller ones, bare-c and weftnet-endpoint for rtt and stream, weftnet-middleware for call and calls on tcp, grpc and nats for calls and topics on tcp, and threads for weftnet-rust up to 1 MiB',
  )

function start([program, ...words]) {
  const running = spawn(program, words, {
    stdio: ['pipe', 'pipe', 'inherit'],
    timeout: Math.ceil(2 * options.seconds + 20) * 1000,
  })
  const lines = createInterface(running.stdout)[Symbol.asyncIterator]()
  const closed = once(running, 'close')
  running.stdin.on('error', () => {})
  return { next: async () => JSON.parse((await lines.next()).value), stop: () => running.stdin.end() && closed }
}

/** Keeps every core of this host busy, until the function that it returns is called. */
async function crowd() {
  const workers = Array.from({ length: availableParallelism() }, () => new Worker('for (;;);', { eval: true }))
  await Promise.all(workers.map((worker) => once(worker, 'online')))
  return () => Promise.all(workers.map((worker) => worker.terminate()))
}

async function measureThreads(provider, size) {
  const running = start([at('../target/release/weftnet-threads'), provider, size, options.seconds])
  return running.next().finally(running.stop)
}

async function measure({ provider, peer }, test, size) {
  if (test === 'threads') return measureThreads(provider, size)
  if (test in PATTERN_TESTS) return measurePattern({ provider, peer }, test, size, options.seconds)
  const command = (role, port) => [
    ...PEERS[peer](provider),
    role,
    test === 'crowded' ? 'rtt' : test,
    size,
    options.seconds,
    provider,
    options.host,
    port,
  ]
  const stopCrowding = test === 'crowded' ? await crowd() : undefined
  const server = start([...options.remote.split(' ').filter(Boolean), ...command('serve', 0)])
  try {
    const client = start(command('call', await server.next()))
    const [{ cpuSeconds, residentKiB, messages, ...measured }, served] = [await client.next(), await server.next()]
    await client.stop()
    const cpuUsPerMessage = ((cpuSeconds + served.cpuSeconds) / messages) * 1e6
    const residentMiB = Math.max(residentKiB, served.residentKiB) / 1024
    return { messagesPerSecond: messages / options.seconds, ...measured, cpuUsPerMessage, residentMiB }
  } finally {
    await stopCrowding?.()
    await server.stop()
  }
}

function summarise(runs) {
  const spread = (name) => {
    const sorted = runs.flatMap((run) => run[name] ?? []).sort((a, b) => a - b)
    const median = (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2
    return [name, { median, min: sorted[0], max: sorted.at(-1) }]
  }
  return Object.fromEntries(Object.keys(Object.assign({}, ...runs)).map(spread))
}

async function measureRound(settings, test, size) {
  const results = new Map()
  for (const setting of settings) {
    try {
      results.set(setting, await measure(setting, test, size))
    } catch {
      console.error(`${setting.peer} gave no result on ${setting.provider} for ${test} at ${formatSize(size)}`)
      process.exitCode = 1
    }
  }
  return results
}

/** A host's speed drifts between rounds by more than close peers differ, so they are compared within one. */
function addTimesBareC(results, test) {
  const timeOf = (result) => (test === 'rtt' ? result.p50Us : 1 / result.messagesPerSecond)
  for (const [{ provider }, bare] of [...results].filter(([{ peer }]) => peer === 'bare-c'))
    for (const [setting, result] of results)
      if (setting.provider === provider) result.timesBareC = timeOf(result) / timeOf(bare)
}

const rows = []
for (const test of tests) {
  for (const size of sizesOf(test)) {
    const runs = new Map(settings.filter((setting) => applies(setting, test, size)).map((setting) => [setting, []]))
    console.error(`${test} at ${formatSize(size)}`)
    for (let round = 0; round < options.rounds; round++) {
      const results = await measureRound(runs.keys(), test, size)
      addTimesBareC(results, test)
      for (const [setting, result] of results) runs.get(setting).push(result)
    }
    for (const [setting, done] of runs)
      if (done.length > 0) rows.push({ test, size, ...setting, rounds: done.length, ...summarise(done) })
  }
}

if (rows.length === 0) refuse('no peer gave a result, so nothing was written')

const round = (value) => Number(value.toPrecision(3))
const short = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 }).format
const withSpread = ({ median, min, max }, show = round) => `${show(median)} (${show(min)} to ${show(max)})`
const percentiles = (row) => ({ 'p50 µs': withSpread(row.p50Us), 'p99 µs': round(row.p99Us.median) })
const costs = (row) => ({ 'CPU µs/message': round(row.cpuUsPerMessage.median), MiB: round(row.residentMiB.median) })
const latencies = (row) => ({ ...percentiles(row), 'p99.9 µs': round(row.p999Us.median), ...costs(row) })
const COLUMNS = {
  call: percentiles,
  calls: (row) => ({ 'calls/s': withSpread(row.messagesPerSecond, short), ...percentiles(row) }),
  'beside-bulk': (row) => ({ ...percentiles(row), 'bulk MB/s': withSpread(row.bulkMegabytesPerSecond) }),
  'fan-out': (row) => ({ 'publishes/s': withSpread(row.messagesPerSecond, short) }),
  threads: (row) => ({
    tls: row.provider === 'tcp',
    'one thread, messages/s': withSpread(row.oneThread, short),
    'two threads': withSpread(row.twoThreads, short),
    gain: withSpread(row.gain),
  }),
  rtt: latencies,
  paced: latencies,
  // A rate counts the stalls that a median would hide.
  crowded: (row) => ({ 'round trips/s': withSpread(row.messagesPerSecond, short), ...latencies(row) }),
  stream: (row) => ({
    'messages/s': withSpread(row.messagesPerSecond, short),
    'GB/s': round((row.messagesPerSecond.median * row.size) / 1e9),
    ...costs(row),
  }),
}
const PLOTS = {
  rtt: ['Round trip, median (lower is better)', 'µs', (row) => [row.p50Us, 1]],
  stream: ['One-way throughput (higher is better)', 'MB/s', (row) => [row.messagesPerSecond, row.size / 1e6]],
}

function report(provider, test) {
  const own = rows.filter((row) => row.provider === provider && row.test === test)
  if (own.length === 0) return
  const labelled = own.map((row) => ({ ...row, peer: labelOf(row.peer, provider) }))
  console.log(`${test} on ${provider}`)
  console.table(
    labelled.map((row) => ({
      size: formatSize(row.size),
      peer: row.peer,
      ...COLUMNS[test](row),
      ...(row.timesBareC && { 'time / bare C': round(row.timesBareC.median) }),
    })),
  )
  if (!(test in PLOTS)) return
  const [title, ...scale] = PLOTS[test]
  const labels = Object.keys(PEERS).map((peer) => labelOf(peer, provider))
  const name = provider === providers[0] ? test : `${test}-${provider.replace(';', '-')}`
  writeFileSync(`${options.out}/${name}.svg`, plot(labelled, labels, `${provider}: ${title}`, ...scale))
}

mkdirSync(options.out, { recursive: true })
for (const provider of providers) for (const test of tests) report(provider, test)
const { out, remote, ...method } = options
const machine = { cpu: cpus()[0].model, cores: cpus().length, node: process.version, libfabric: fabricInfo().version }
writeFileSync(`${out}/results.json`, JSON.stringify({ machine, method, rows }))
console.log(`wrote results.json and the plots to ${out}`)
