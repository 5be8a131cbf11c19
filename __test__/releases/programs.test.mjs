// The last release's examples, and the programs in its docs, run unchanged on this code.
import { execFile, spawn } from 'node:child_process'
import { once } from 'node:events'
import { copyFileSync, cpSync, mkdirSync, readdirSync, readFileSync, rmSync, symlinkSync, writeFileSync } from 'node:fs'
import { promisify } from 'node:util'
import test from 'ava'
import { root } from '../helpers/child.mjs'
import { programsIn, testExamples } from '../helpers/examples.mjs'
import { release } from '../helpers/release.mjs'

const folder = `${root}target/last-release-programs/`
const run = (program, ...words) => promisify(execFile)(program, words, { cwd: folder })

rmSync(folder, { recursive: true, force: true })
mkdirSync(`${folder}node_modules`, { recursive: true })
for (const part of ['README.md', 'docs', 'examples']) cpSync(release + part, folder + part, { recursive: true })
writeFileSync(`${folder}package.json`, '{}')
symlinkSync(root, `${folder}node_modules/weftnet`)

testExamples(folder)

test('the README’s program compiles and runs', async (t) => {
  const [{ code, stdout }] = programsIn(`${release}README.md`, 'ts')
  writeFileSync(`${folder}readme.mts`, code)
  const flags = '--ignoreConfig --strict --module nodenext --target es2022'
  await run(`${root}node_modules/.bin/tsc`, ...flags.split(' '), 'readme.mts')
  t.deepEqual(await run(process.execPath, 'readme.mjs'), { stdout, stderr: '' })
})

/** The examples of the crate, and the blocks of docs/rust.md, by the names of their programs. */
function rustSources() {
  const examples = `${release}crates/weftnet/examples/`
  const blocks = programsIn(`${release}docs/rust.md`, 'rust')
  return new Map([
    ...readdirSync(examples).map((file) => [file.replace('.rs', ''), readFileSync(examples + file)]),
    ...blocks.map(({ code }, index) => [`block-${index + 1}`, code]),
  ])
}

const sources = rustSources()
const rust = (name) => `${root}target/debug/released-${name}`

test('the Rust programs build outside the workspace', async (t) => {
  mkdirSync(`${folder}src/bin`, { recursive: true })
  for (const [name, code] of sources) writeFileSync(`${folder}src/bin/released-${name}.rs`, code)
  // With the workspace's profiles, versions and folder, most of what it has built is used again.
  const [profiles] = /^\[profile\..*/ms.exec(readFileSync(`${root}Cargo.toml`, 'utf8'))
  const manifest = `
    package = { name = "released-programs", edition = "2024" }
    workspace = {}

    [dependencies]
    weftnet = { path = "${root}crates/weftnet", features = ["blocking"] }
    anyhow = "1"
    futures-util = { version = "0.3", default-features = false, features = ["alloc", "async-await-macro", "sink"] }
    rustix = { version = "1", features = ["event", "fs", "mm"] }
    serde = { version = "1", features = ["derive"] }
    tokio = { version = "1", features = ["io-util", "macros", "rt-multi-thread"] }
    tower = { version = "0.5", default-features = false, features = ["limit", "util"] }

    ${profiles}
    # These two are built anew, and optimising them would take longer than they run.
    [profile.dev.package.weftnet]
    opt-level = 0
    [profile.dev.package.released-programs]
    opt-level = 0`
  writeFileSync(`${folder}Cargo.toml`, manifest)
  copyFileSync(`${root}Cargo.lock`, `${folder}Cargo.lock`)
  await t.notThrowsAsync(run('cargo', 'build', '--quiet', '--target-dir', `${root}target`))
})

test('the blocks of docs/rust.md run', async (t) => {
  const blocks = [...sources.keys()].filter((name) => name.startsWith('block-'))
  t.true(blocks.length > 0)
  for (const name of blocks) await t.notThrowsAsync(run(rust(name)))
})

test('the Rust examples run', async (t) => {
  t.regex((await run(rust('ping_pong'))).stdout, /^2000 round trips/)
  t.regex((await run(rust('readout'))).stdout, /summaries arrived unchanged/)

  const server = spawn(rust('tensors'), ['serve'])
  t.teardown(() => server.kill())
  const addresses = `${(await once(server.stdout, 'data'))[0]}`.trim().split(' ')
  const [{ stdout }, exit] = await Promise.all([run(rust('tensors'), 'use', ...addresses), once(server, 'exit')])
  t.regex(stdout, /^w 1099511627776 true 400000\n.*\n4950000 None\n(log\.step \d\n){100}\d+ 1048576\n$/)
  t.deepEqual(exit, [0, null])
})
