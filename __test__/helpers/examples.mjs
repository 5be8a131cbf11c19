import { execFile } from 'node:child_process'
import { createHash } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { promisify } from 'node:util'
import test from 'ava'

/** The programs on a page of the docs. `// prints X` says what each prints. */
export function programsIn(page, language = 'js') {
  return [...readFileSync(page, 'utf8').matchAll(RegExp(`^\`\`\`${language}\n(.*?)^\`\`\``, 'gms'))].map(
    ([, code]) => ({
      code,
      stdout: [...code.matchAll(/\/\/ prints (.*)/g)].map(([, line]) => `${line}\n`).join(''),
    }),
  )
}

/**
 * Declares a test for each of the folder's examples, and for each block of code in its docs. `unreleased` has the names and outputs of
 * the examples that the last release lacks.
 */
export function testExamples(folder, unreleased = []) {
  const node = (...words) => promisify(execFile)(process.execPath, words, { cwd: folder, timeout: 120_000 })

  test('the demo streams a file and checks it, or says why it cannot', async (t) => {
    const { stdout } = await node('examples/demo.mjs')
    t.true(stdout.includes(createHash('sha256').update(readFileSync(process.execPath)).digest('hex')))
    t.regex(stdout, /provider +(tcp|shm|verbs).*throughput +\d+ MB\/s.*round trip +[\d.]+ µs/s)
    t.regex(
      (await t.throwsAsync(node('examples/demo.mjs', 'missing'), { code: 1 })).stderr,
      /^demo: .*no such file.*missing/,
    )
  })

  for (const [example, expected] of [
    ['event-builder', 'built 500 events from 40 links\n'],
    ['pull-model', 'pulled 1073741824 bytes, and the SHA-256 matches\n'],
    ['shuffle', 'shuffled 1200000 keys among 6 processes\n'],
    ['parameter-server', 'fitted 250000 weights in 90 updates\n'],
    ['detector-feed', 'recorded 96000 fragments; the monitor saw or counted 96000\n'],
    ...unreleased,
  ]) {
    test(`the ${example} example runs`, async (t) => {
      const { stdout, stderr } = await node(`examples/${example}.mjs`)
      t.is(stdout, expected)
      t.regex(stderr, /^(\r\[#+\] 100%\n)?$/)
    })
  }

  for (const page of ['README.md', 'docs/guide.md', 'docs/operating.md', 'docs/security.md']) {
    const blocks = programsIn(`${folder}${page}`)
    // The README's own example is TypeScript, so it needs a compiler first.
    if (page !== 'README.md') test(`${page} has code`, (t) => t.true(blocks.length > 0))
    for (const [index, { code, stdout }] of blocks.entries()) {
      test(`block ${index + 1} of ${page} runs`, async (t) => {
        t.not(stdout, '')
        t.deepEqual(await node('--input-type=module', '-e', code), { stdout, stderr: '' })
      })
    }
  }
}
