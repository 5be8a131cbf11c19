// The layers of docs/architecture.md: each may use only those that are listed for it, and theirs.
import { readdirSync, readFileSync } from 'node:fs'
import { dirname, join, relative } from 'node:path'
import { fileURLToPath } from 'node:url'
import test from 'ava'

const root = fileURLToPath(new URL('../..', import.meta.url))

const RUST = {
  patterns: ['api', 'calls', 'topics'],
  calls: ['value'],
  topics: ['channels', 'memory'],
  value: ['channels'],
  channels: ['protocol'],
  api: ['driver'],
  driver: ['engine'],
  engine: ['connection'],
  connection: ['protocol', 'transport'],
  endpoint: ['transport'],
  protocol: ['memory', 'tls'],
  tls: [],
  transport: ['memory', 'platform'],
  memory: ['fabric'],
  platform: [],
  fabric: [],
}
const TYPESCRIPT = {
  cli: ['patterns'],
  patterns: ['api', 'rpc', 'topics'],
  rpc: ['values'],
  topics: ['channels'],
  values: ['channels'],
  channels: ['common'],
  api: ['send', 'receive'],
  send: ['memory'],
  receive: ['memory'],
  memory: ['runtime'],
  runtime: ['common'],
  common: [],
}

const below = (layers, layer) => layers[layer].flatMap((next) => [next, ...below(layers, next)])

/** Every use of one layer by another, as `{ file, from, to }`. */
function usesIn(folder, layers, layersNamedIn) {
  const folders = readdirSync(folder, { withFileTypes: true }).filter((entry) => entry.isDirectory())
  return folders.flatMap(({ name: from }) =>
    readdirSync(join(folder, from), { recursive: true })
      .filter((file) => /\.(rs|ts)$/.test(file))
      .map((file) => join(from, file))
      .flatMap((file) =>
        layersNamedIn(readFileSync(join(folder, file), 'utf8'), file).map((to) => ({ file, from, to })),
      )
      .filter(({ to }) => to !== from && to in layers),
  )
}

const rustUses = usesIn(join(root, 'crates/weftnet/src'), RUST, (text) =>
  [...text.matchAll(/\bcrate::(\w+)|\b(libfabric_sys)::/g)].map(([, layer]) => layer ?? 'fabric'),
)
const typeScriptUses = usesIn(join(root, 'ts'), TYPESCRIPT, (text, file) =>
  [...text.matchAll(/from '(\.[^']*)'/g)].map(([, path]) => relative('.', join(dirname(file), path)).split('/')[0]),
)

for (const [language, layers, uses] of [
  ['Rust', RUST, rustUses],
  ['TypeScript', TYPESCRIPT, typeScriptUses],
]) {
  test(`the ${language} layers depend downward only`, (t) => {
    t.true(uses.length > 0)
    t.deepEqual(
      uses.filter(({ from, to }) => !below(layers, from).includes(to)),
      [],
    )
  })
}

test('only the transport and memory know of libfabric', (t) => {
  const users = new Set(rustUses.filter(({ to }) => to === 'fabric').map(({ from }) => from))
  t.deepEqual([...users].toSorted(), ['memory', 'transport'])
})
