// Release 1's examples, and the code in its docs, run unchanged on this code.
import { execFile } from 'node:child_process'
import { copyFileSync, cpSync, mkdirSync, rmSync, symlinkSync, writeFileSync } from 'node:fs'
import { promisify } from 'node:util'
import test from 'ava'
import { root } from '../helpers/child.mjs'
import { testExamples } from '../helpers/examples.mjs'
import { release1 } from '../helpers/release-1.mjs'

const folder = `${root}target/release-1-programs/`
rmSync(folder, { recursive: true, force: true })
mkdirSync(`${folder}node_modules`, { recursive: true })
for (const part of ['README.md', 'docs', 'examples']) cpSync(release1 + part, folder + part, { recursive: true })
writeFileSync(`${folder}package.json`, '{}')
symlinkSync(root, `${folder}node_modules/weftnet`)

testExamples(folder)

test('the Rust example builds and runs', async (t) => {
  const manifest = `
    package = { name = "release-1-example", edition = "2024" }
    bin = [{ name = "release-1-example", path = "ping_pong.rs" }]
    workspace = {}

    [dependencies]
    weftnet.path = "${root}crates/weftnet"
    tokio = { version = "1", features = ["macros", "rt"] }`
  writeFileSync(`${folder}Cargo.toml`, manifest)
  copyFileSync(`${root}Cargo.lock`, `${folder}Cargo.lock`)
  copyFileSync(`${release1}crates/weftnet/examples/ping_pong.rs`, `${folder}ping_pong.rs`)
  const run = promisify(execFile)('cargo', ['run', '--quiet', '--target-dir', `${root}target/outside`], { cwd: folder })
  t.regex((await run).stdout, /^2000 round trips/)
})
