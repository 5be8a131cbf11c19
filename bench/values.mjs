// Times `encode` and `decode` beside JSON, on values of many shapes. Usage: node bench/values.mjs [SHAPE...]
import { deepStrictEqual } from 'node:assert'
import { decode, encode } from 'weftnet'

const ROUNDS = 7
const ROUND_MS = 60

const list = (length, make) => Array.from({ length }, (_, index) => make(index))
const tree = (depth) => (depth === 0 ? { leaf: true } : { depth, left: tree(depth - 1), right: tree(depth - 1) })
const chain = (depth) => (depth === 0 ? null : { depth, next: chain(depth - 1) })
const keyOf = (index) => `key-${(index * 2654435761).toString(36)}`
const CHINESE = '消息按顺序到达，不会丢失，也不会重复。'

/** Each gives a value, and what a program would give JSON in its place if that differs. */
const SHAPES = {
  'small request': () => [
    { id: 7, model: 'small-v2', prompt: 'A line of text. '.repeat(8), options: { topK: 40, stop: ['\n'] } },
  ],
  '1,000 records': () => [list(1000, (id) => ({ id, name: `sensor-${id}`, value: id / 7, tags: ['east', 'hot'] }))],
  'wide records': () => [list(100, (id) => Object.fromEntries(list(40, (at) => [`column${at}`, id + at])))],
  'deep tree': () => [tree(12)],
  'deep chains': () => [list(100, () => chain(60))],
  '100,000 keys in one object': () => [Object.fromEntries(list(100_000, (index) => [keyOf(index), index]))],
  '100,000 keys in their own objects': () => [list(100_000, (index) => ({ [keyOf(index)]: index }))],
  '100,000 numeric keys': () => [Object.fromEntries(list(100_000, (index) => [1000 + 37 * index, index]))],
  '1,000,000 integers': () => [list(1e6, (index) => (index * 7919) % 100_000)],
  '1,000,000 digits': () => [list(1e6, (index) => index % 10)],
  '1,000,000 floats': () => [list(1e6, (index) => index / 7)],
  '10,000 small typed arrays': () => {
    const arrays = list(10_000, (index) => Float32Array.of(index, 0.5, -1, 2))
    return [arrays, arrays.map((array) => [...array])]
  },
  '10,000 identifiers': () => [list(10_000, (index) => `${keyOf(index)}-4b0f-11ee-be56-0242ac120002`)],
  '1 MiB of ASCII': () => ['Words in a row, '.repeat(1 << 16)],
  '1 MiB of Chinese': () => [CHINESE.repeat(18_400)],
  '10,000 Chinese phrases': () => [list(10_000, (id) => ({ 编号: id, 文本: CHINESE.slice(id % 16) }))],
}

function microseconds(run) {
  const began = performance.now()
  let count = 0
  for (let batch = 1; performance.now() - began < ROUND_MS; batch = Math.min(2 * batch, 1 + (count >> 3)))
    for (let left = batch; left > 0; left--, count++) run()
  return ((performance.now() - began) * 1000) / count
}

const median = (numbers) => numbers.toSorted((a, b) => a - b)[numbers.length >> 1]

const asked = process.argv.slice(2)
const unknown = asked.find((name) => !(name in SHAPES))
if (unknown) throw new Error(`there is no shape "${unknown}"; the shapes are: ${Object.keys(SHAPES).join('; ')}`)

console.log('| Value | Encode, µs | JSON | Decode, µs | JSON | Both, times as fast |\n|---|---|---|---|---|---|')
for (const name of asked.length > 0 ? asked : Object.keys(SHAPES)) {
  const [value, asJson = value] = SHAPES[name]()
  const [ours, theirs] = [encode(value), Buffer.from(JSON.stringify(asJson))]
  deepStrictEqual(decode(ours), value)
  const runs = [
    () => encode(value),
    () => Buffer.from(JSON.stringify(asJson)),
    () => decode(ours),
    () => JSON.parse(theirs.toString()),
  ]
  const rounds = list(ROUNDS, () => runs.map(microseconds))
  const times = runs.map((_, index) => Number(median(rounds.map((round) => round[index])).toPrecision(3)))
  const ratio = median(
    rounds.map(([encoding, stringifying, decoding, parsing]) => (stringifying + parsing) / (encoding + decoding)),
  )
  console.log(`| ${name} | ${times.join(' | ')} | ${ratio.toFixed(2)} |`)
}
