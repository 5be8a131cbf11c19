// The crate keeps the last release's API, as cargo-semver-checks reads the two, but for the breaks in CHANGELOG.md.
import { execFile } from 'node:child_process'
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { promisify } from 'node:util'
import test from 'ava'
import { root } from '../helpers/child.mjs'
import { listedBreaks, release } from '../helpers/release.mjs'

/** A line for each break, such as `variant Topic:Id`. */
async function breaksBetween(old, current, ...more) {
  const words = ['semver-checks', '--release-type=minor', '--color=never', '--baseline-root', old, ...more]
  // In one folder, the two versions share the build of their dependencies.
  const options = { cwd: current, env: { ...process.env, CARGO_BUILD_BUILD_DIR: `${release}build` } }
  const { code, stdout, stderr } = await promisify(execFile)('cargo', words, options).catch((error) => error)
  const lines = [...stdout.matchAll(/^Failed in:\n((?: {2}.*\n)+)/gm)].flatMap(([, list]) => list.trim().split('\n'))
  if (code !== undefined && lines.length === 0) throw new Error(`cargo-semver-checks failed: ${stdout}${stderr}`)
  // The path of a file could hold a listed name.
  return lines.map((line) => line.replace(/\S+\.rs:\d+/g, '').trim())
}

/** The tool words each kind of break in its own way, so a path names the lines that have all its parts. */
function unlisted(breaks, names) {
  const paths = names.filter((name) => name.startsWith('weftnet::')).map((name) => name.split('::').slice(1))
  return breaks.filter((line) => !paths.some((parts) => parts.every((part) => line.split(/\W+/).includes(part))))
}

test('the Rust surface breaks nothing that the changelog does not list', async (t) => {
  const breaks = await breaksBetween(`${release}crates/weftnet`, `${root}crates/weftnet`, '--package=weftnet')
  t.deepEqual(unlisted(breaks, listedBreaks()), [])
})

test('a new variant and a removed method are each caught, until the changelog names them', async (t) => {
  const crateOf = (source) => {
    const folder = mkdtempSync(`${tmpdir()}/weftnet-`)
    t.teardown(() => rmSync(folder, { recursive: true }))
    mkdirSync(`${folder}/src`)
    writeFileSync(`${folder}/Cargo.toml`, 'package = { name = "weftnet", version = "0.1.0", edition = "2024" }')
    writeFileSync(`${folder}/src/lib.rs`, source)
    return folder
  }
  const old = crateOf('pub enum Gap { Slow } impl Gap { pub fn count(&self) {} }')
  const breaks = await breaksBetween(old, crateOf('pub enum Gap { Slow, Large }'))
  const left = (...names) => unlisted(breaks, names).length
  t.deepEqual([left(), left('Gap', 'weftnet::Gap::Slow'), left('weftnet::Gap::Large')], [2, 2, 1])
  t.is(left('weftnet::Gap::Large', 'weftnet::Gap::count'), 0)
})
