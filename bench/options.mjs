// The benchmark's options, checked before anything is measured.
import { fileURLToPath } from 'node:url'
import { parseArgs } from 'node:util'
import { PATTERN_TESTS } from './patterns.mjs'

const MESSAGE_TESTS = ['rtt', 'stream', 'paced', 'crowded']
const TESTS = [...MESSAGE_TESTS, ...Object.keys(PATTERN_TESTS), 'threads']
/** The default `maxMessageSize`, which the peers keep. */
const LARGEST_SIZE = 64 << 20
const DEFAULTS = {
  peers:
    'weftnet,weftnet-zero-copy,weftnet-rust,weftnet-rust-many,weftnet-endpoint,net-batched,zeromq,grpc,nats,bare-c',
  tests: TESTS.join(),
  sizes: '8,64,4096,65536,1048576,16777216',
  // For all but `rtt`, `stream` and `threads`.
  'request-sizes': '64',
  rounds: '3',
  seconds: '1',
  // With `remote`, only 'tcp'.
  provider: 'tcp,shm,tcp;ofi_rxm,udp;ofi_rxd',
  // Where the serving end listens, and the command that starts it there, such as 'ssh node2'.
  host: '127.0.0.1',
  remote: '',
  out: fileURLToPath(new URL('../target/bench', import.meta.url)),
}
const USAGE = `The options, with their defaults. docs/benchmark.md explains them.
${Object.entries(DEFAULTS)
  .map(([name, value]) => `  --${name} '${value}'`)
  .join('\n')}`

export function refuse(reason) {
  console.error(`bench: ${reason}`)
  process.exit(2)
}

function parse() {
  const strings = Object.keys(DEFAULTS).map((name) => [name, { type: 'string' }])
  try {
    return parseArgs({ options: { ...Object.fromEntries(strings), help: { type: 'boolean' } } }).values
  } catch (error) {
    refuse(`${error.message}\n${USAGE}`)
  }
}

export function readOptions(knownPeers) {
  const { help, ...typed } = parse()
  const given = { ...DEFAULTS, ...(typed.remote ? { provider: 'tcp', tests: MESSAGE_TESTS.join() } : {}), ...typed }
  if (help) {
    console.log(USAGE)
    process.exit(0)
  }
  const check = (name, text, isValid, wanted) =>
    isValid(text) ? text : refuse(`--${name} takes ${wanted}, not '${text}'`)
  const one = (name, ...rule) => check(name, given[name], ...rule)
  const list = (name, ...rule) => given[name].split(',').map((text) => check(name, text.trim(), ...rule))
  const among = (names) => [(text) => names.includes(text), `any of ${names.join(', ')}`]
  const isCount = (text) => Number.isInteger(Number(text)) && text > 0
  const isSize = (text) => isCount(text) && text <= LARGEST_SIZE
  const sizesOf = (name) => list(name, isSize, `numbers of bytes from 1 to ${LARGEST_SIZE}`).map(Number)
  return {
    ...given,
    hasNamedProviders: typed.provider !== undefined,
    peers: list('peers', ...among(knownPeers)),
    tests: list('tests', ...among(given.remote ? MESSAGE_TESTS : TESTS)),
    provider: list(
      'provider',
      (text) => text !== '' && !(text === 'shm' && given.remote),
      'names, and no shm with --remote',
    ),
    sizes: sizesOf('sizes'),
    'request-sizes': sizesOf('request-sizes'),
    rounds: Number(one('rounds', isCount, 'a whole number above 0')),
    seconds: Number(one('seconds', (text) => text >= 0.1 && text <= 3600, 'a number from 0.1 to 3600')),
  }
}
