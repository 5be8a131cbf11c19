// The async iterables that users stream: generators, Node streams and web streams. Each ends early in its own way.
import type { Readable } from 'node:stream'
import { nothing } from '../common/deadline'

export type Source = AsyncIterable<unknown>

/** Packages bring their own copies of Node's stream classes, so it goes by the methods. */
export function isNodeStream(source: Source): source is Readable {
  const { on, destroy } = source as Partial<Readable>
  return typeof on === 'function' && typeof destroy === 'function'
}

export function openSource(source: Source): AsyncIterator<unknown> {
  // A web stream's own iterator puts off `return` until the read that is pending has ended, which may be never.
  const reader = (source as Partial<ReadableStream<unknown>>).getReader?.()
  if (!reader) return source[Symbol.asyncIterator]()
  const cancel = async (): Promise<IteratorResult<unknown>> => ({ done: true, value: await reader.cancel() })
  return { next: () => reader.read() as Promise<IteratorResult<unknown>>, return: cancel }
}

/** Ends a source early. Resolves when it has cleaned up, and never rejects. */
export async function closeSource(source: Source, iterator?: AsyncIterator<unknown>): Promise<void> {
  // Its cleaning up is user code, which must not run inside the caller.
  await undefined
  try {
    // A Node stream's iterator ignores `return` before its first item, and while it waits for one.
    if (isNodeStream(source)) source.on('error', nothing).destroy()
    await (iterator ?? openSource(source)).return?.()
  } catch {
    // The call has its outcome already.
  }
}
