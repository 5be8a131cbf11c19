import { spawnSync } from 'node:child_process'
import test from 'ava'
import { root } from '../helpers/child.mjs'

test('the benchmark names a mistaken option before it measures anything', (t) => {
  for (const [words, reason] of [
    [['--tests', 'rtt, latency'], /--tests takes any of rtt, stream, paced, crowded, call, .*, not 'latency'/],
    [['--peers', 'weftnet,'], /--peers takes any of .*, not ''/],
    [['--sizes', '4k'], /--sizes takes numbers of bytes .*, not '4k'/],
    [['--sizes', '64,0'], /--sizes takes .*, not '0'/],
    [['--sizes', '1.5'], /--sizes takes .*, not '1.5'/],
    [['--rounds', '0'], /--rounds takes a whole number/],
    [['--seconds', '1s'], /--seconds takes a number/],
    [['--remote', 'false', '--provider', 'tcp,shm'], /no shm with --remote/],
    [['--size', '64'], /Unknown option '--size'.*--sizes/s],
    [['--peers', 'weftnet-zero-copy', '--tests', 'rtt'], /nothing to run/],
  ]) {
    const options = { cwd: root, encoding: 'utf8', timeout: 20_000 }
    const { status, stdout, stderr } = spawnSync(process.execPath, ['bench/run.mjs', ...words], options)
    t.deepEqual({ status, stdout }, { status: 2, stdout: '' })
    t.regex(stderr, reason)
  }
})
