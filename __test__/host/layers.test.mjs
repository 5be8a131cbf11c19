// The layers of docs/architecture.md: each may use only those that are listed for it, and theirs.
import { readdirSync, readFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { fileURLToPath } from 'node:url'
import test from 'ava'
import { crateOf, readCrate } from './rust-modules.mjs'

const root = fileURLToPath(new URL('../..', import.meta.url))

const RUST = {
  blocking: ['api'],
  patterns: ['api', 'calls', 'topics'],
  calls: ['value'],
  topics: ['channels', 'memory'],
  value: ['channels'],
  channels: ['protocol'],
  api: ['engine'],
  engine: ['control'],
  control: ['connection'],
  connection: ['progress'],
  progress: ['options'],
  endpoint: ['options'],
  options: ['link', 'protocol'],
  protocol: ['memory', 'tls'],
  tls: [],
  link: ['memory', 'platform'],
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

const layerOf = (file) => file.split(/[/.]/)[0]

/** Every use of one layer by another, as `{ file, used, from, to }`. */
const usesBetweenLayers = (files, layers) =>
  files
    .flatMap(({ file, uses }) => uses.map((used) => ({ file, used, from: layerOf(file), to: layerOf(used) })))
    .filter(({ from, to }) => from !== to && from in layers && to in layers)

/** The files that import themselves, by way of others. */
function filesInCircles(files) {
  const usesOf = new Map(files.map(({ file, uses }) => [file, uses]))
  return [...usesOf.keys()].filter((file) => {
    const reached = new Set(usesOf.get(file))
    for (const next of reached) for (const used of usesOf.get(next) ?? []) reached.add(used)
    return reached.has(file)
  })
}

const rustFiles = readCrate(join(root, 'crates/weftnet/src'))
const typeScriptFiles = readdirSync(join(root, 'ts'), { recursive: true })
  .filter((file) => file.endsWith('.ts'))
  .map((file) => {
    const imports = readFileSync(join(root, 'ts', file), 'utf8').matchAll(/from '(\.[^']*)'/g)
    return { file, uses: [...imports].map(([, path]) => join(dirname(file), path)) }
  })
const rustUses = usesBetweenLayers(rustFiles, RUST)
const typeScriptUses = usesBetweenLayers(typeScriptFiles, TYPESCRIPT)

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

test('only links and memory know of libfabric', (t) => {
  const users = new Set(rustUses.filter(({ to }) => to === 'fabric').map(({ from }) => from))
  t.deepEqual([...users].toSorted(), ['link', 'memory'])
})

test('every folder of source is a layer', (t) => {
  const strays = (files, layers) => files.filter(({ file }) => file.includes('/') && !(layerOf(file) in layers))
  t.deepEqual([...strays(rustFiles, RUST), ...strays(typeScriptFiles, TYPESCRIPT)], [])
})

test('an import is traced through re-exports, and a circle of imports is found', (t) => {
  const files = crateOf([
    ['lib.rs', 'pub use api::{Outer as Renamed};'],
    ['api/mod.rs', 'pub use inner::Inner;\npub use outer::Outer;'],
    ['api/outer.rs', 'use super::Inner;'],
    ['api/inner.rs', 'fn new() { super::Outer::new() }'],
    ['link/ring.rs', 'use crate::{Renamed, api::{inner::Inner}};\nimpl Renamed {}'],
  ])
  const expected = { uses: ['api/outer.rs', 'api/inner.rs'], typesWithMethods: ['api/outer.rs::Renamed'] }
  t.like(files.at(-1), expected)
  t.deepEqual(filesInCircles(files), ['api/outer.rs', 'api/inner.rs'])
})

for (const folder of ['connection', 'api']) {
  test(`${folder}/ has no circle of imports`, (t) => {
    const files = rustFiles.filter(({ file }) => layerOf(file) === folder)
    t.true(files.length > 20)
    t.deepEqual(filesInCircles(files), [])
  })
}

test('no Rust type has its methods in more than four files', (t) => {
  const types = [rustFiles, readCrate(join(root, 'crates/weftnet-node/src'))].flatMap((files) =>
    files.flatMap(({ typesWithMethods }) => typesWithMethods),
  )
  const fileCount = (type) => types.filter((other) => other === type).length
  t.true(fileCount('api/connection.rs::Connection') > 1)
  t.deepEqual([...new Set(types.filter((type) => fileCount(type) > 4))], [])
})
