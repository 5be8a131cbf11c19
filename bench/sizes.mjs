// Sends one size of message one way over a plain connection, as the requests of calls, and on a topic, and compares the rates.
//
//   cargo build --release --package weftnet-bench && node bench/sizes.mjs --rounds 3
//
// An end is run with `plain|calls|topics listen|dial SIZE COUNT ADDRESS`, where COUNT is the number of callers or of subscribers.
// The end that listens prints its address. The end that receives prints its bytes a second, summed over its subscribers, and exits.
// Every option but `maxMessageSize` has its default.
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { createInterface } from 'node:readline'
import { fileURLToPath } from 'node:url'
import { parseArgs } from 'node:util'
import { formatSize } from './plot.mjs'

const at = (path) => fileURLToPath(new URL(path, import.meta.url))
const PROGRAMS = { node: [process.execPath, at('peers/sizes.mjs')], rust: [at('../target/release/weftnet-sizes')] }
const POWERS_OF_FOUR = Array.from({ length: 8 }, (_, index) => 2 ** (14 + 2 * index))
const DEFAULTS = {
  languages: 'node,rust',
  providers: 'tcp,shm',
  sizes: POWERS_OF_FOUR.join(),
  rounds: '3',
  subscribers: '1',
}
const { values } = parseArgs({
  options: Object.fromEntries(
    Object.entries(DEFAULTS).map(([name, text]) => [name, { type: 'string', default: text }]),
  ),
})

async function measure(language, provider, style, size) {
  // Calls keep as much under way as a plain connection's window does, with 2 to 256 callers.
  const callers = Math.min(Math.max(2, Math.floor((4 << 20) / size)), 256)
  const count = style === 'topics' ? values.subscribers : callers
  const start = (role, address) => {
    const [program, ...words] = [...PROGRAMS[language], style, role, size, count, address]
    const running = spawn(program, words, { stdio: ['ignore', 'pipe', 'inherit'], timeout: 120_000 })
    const lines = createInterface(running.stdout)[Symbol.asyncIterator]()
    return { running, closed: once(running, 'close'), next: async () => (await lines.next()).value }
  }
  const listening = start('listen', `${provider}://127.0.0.1:0`)
  const dialling = start('dial', await listening.next())
  const rate = Number(await (style === 'topics' ? dialling : listening).next())
  await Promise.all([listening, dialling].map(({ running, closed }) => running.kill() && closed))
  if (!(rate > 0)) throw new Error(`${style} in ${language} gave no result on ${provider} at ${formatSize(size)}`)
  return rate / 1e9
}

const median = (numbers) => numbers.sort((a, b) => a - b)[numbers.length >> 1].toFixed(2)
for (const language of values.languages.split(',')) {
  for (const provider of values.providers.split(',')) {
    console.log(`${language} on ${provider}: GB/s, and the ratio to plain within a round`)
    for (const size of values.sizes.split(',').map(Number)) {
      const rounds = []
      while (rounds.length < Number(values.rounds)) {
        const of = (style) => measure(language, provider, style, size)
        rounds.push({ plain: await of('plain'), calls: await of('calls'), topics: await of('topics') })
      }
      const show = (style) =>
        `${style} ${median(rounds.map((it) => it[style]))} (${median(rounds.map((it) => it[style] / it.plain))}x)`
      const plain = median(rounds.map((round) => round.plain))
      console.log(`${formatSize(size).padStart(9)}  plain ${plain}  ${show('calls')}  ${show('topics')}`)
    }
  }
}
