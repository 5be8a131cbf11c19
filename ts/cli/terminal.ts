import { pipeline } from 'node:stream/promises'

const PROGRESS_MS = 250

/** Takes lines only as fast as standard output does. A reader that has seen enough, such as `head`, is no failure. */
export async function printLines(lines: AsyncIterable<string> | Iterable<string>): Promise<void> {
  async function* ended(): AsyncGenerator<string> {
    for await (const line of lines) yield `${line}\n`
  }
  await pipeline(ended, process.stdout, { end: false }).catch((error: NodeJS.ErrnoException) => {
    if (error.code !== 'EPIPE') throw error
  })
}

export function formatBytes(bytes: number): string {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3))
  return `${(bytes / 1000 ** power).toFixed(power === 0 ? 0 : 2)} ${['B', 'kB', 'MB', 'GB', 'TB'][power]}`
}

/** Keeps one line of progress on standard error, if that is a terminal. Returns the function that ends it. */
export function showProgress(bytesSoFar: () => number): () => void {
  if (!process.stderr.isTTY) return () => {}
  const start = performance.now()
  const show = () => {
    const [bytes, seconds] = [bytesSoFar(), (performance.now() - start) / 1000]
    process.stderr.write(`\r${formatBytes(bytes)} in ${seconds.toFixed(1)} s, ${formatBytes(bytes / seconds)}/s\x1b[K`)
  }
  const timer = setInterval(show, PROGRESS_MS)
  return () => {
    clearInterval(timer)
    show()
    process.stderr.write('\n')
  }
}
