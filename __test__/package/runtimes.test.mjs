// The built package on Bun and Deno.
import { copyFileSync, writeFileSync } from 'node:fs'
import test from 'ava'
import { root } from '../helpers/child.mjs'
import { programsIn } from '../helpers/examples.mjs'
import { project, tarballs } from '../helpers/package.mjs'

const programs = ['guide', 'security'].flatMap((page) => programsIn(`${root}docs/${page}.md`))

const SERVER = `
  import { RpcServer } from 'weftnet'
  const add = ([a, b]) => {
    server.close().then(() => console.log('served'))
    return a + b
  }
  const server = await RpcServer.listen('127.0.0.1:0', { add })
  console.log(String(server.address))`

const VALUES = `
  import { checkValues } from './values.mjs'
  for (let seed = 0; seed < 300; seed++) checkValues(seed)
  console.log('checked')`

for (const [name, words] of [
  ['Bun', 'bun'],
  ['Deno', 'deno run --allow-all'],
]) {
  test(`${name} runs the guides' programs, the examples and the command`, async (t) => {
    const { cwd, run } = project(t)
    await run(`npm install --ignore-scripts ${tarballs.join(' ')}`)
    const quiet = 'NO_COLOR=1 DO_NOT_TRACK=1 DENO_NO_UPDATE_CHECK=1'
    const runtime = `${quiet} timeout --signal KILL 60 ${root}target/conda/runtimes/bin/${words}`

    t.true(programs.length > 10)
    for (const { code, stdout } of programs) {
      writeFileSync(`${cwd}/program.mjs`, code)
      t.is(await run(`${runtime} program.mjs 2>&1`), stdout.trim(), code)
    }
    for (const [example, expected] of [
      ['event-builder', /^built 500 events/],
      ['shuffle', /^shuffled 1200000 keys/],
      ['parameter-server', /^fitted 250000 weights/],
      ['detector-feed', /^recorded 96000 fragments/],
    ])
      t.regex(await run(`${runtime} node_modules/weftnet/examples/${example}.mjs 2>&1`), expected)
    for (const file of ['values.mjs', 'seeded.mjs']) copyFileSync(`${root}__test__/helpers/${file}`, `${cwd}/${file}`)
    writeFileSync(`${cwd}/program.mjs`, VALUES)
    t.is(await run(`${runtime} program.mjs 2>&1`), 'checked')
    const command = `${runtime} node_modules/weftnet/dist/cli/main.js`
    t.regex(await run(`${command} info`), /^libfabric /)

    // Neither end has anything but weftnet to keep it alive.
    writeFileSync(`${cwd}/server.mjs`, SERVER)
    t.is(
      await run(`${runtime} server.mjs | { read -r address; ${command} call $address add '[1, 2]'; cat; }`),
      '3\nserved',
    )
  })
}
