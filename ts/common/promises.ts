// The promises of calls. A failure that nobody looks at becomes a process warning: never an unhandled rejection, and never silence.
import { nothing } from './deadline'
import { nextIteration, now } from './timers'

export const RESOLVED = Promise.resolve()

/** Kept, as a test's mocked clock may replace it. */
const { nextTick } = process

/** Runs `action` once the promises that have been settled have run, and all that those lead to. */
export function afterMicrotasks(action: () => void): void {
  void RESOLVED.then(() => nextTick(action))
}

const observed = new WeakSet<object>()
/** A burst of sends fails alike, and one warning says it all. */
const REPEAT_MS = 1000
let lastWarning = { message: '', at: 0 }

export function markObserved<T>(error: T): T {
  if (error instanceof Error) observed.add(error)
  return error
}

export function warnUnlessObserved(error: unknown, isObserved: () => boolean): void {
  nextIteration(() => {
    if (!(error instanceof Error) || observed.has(error) || isObserved()) return
    markObserved(error)
    if (error.message === lastWarning.message && now() < lastWarning.at + REPEAT_MS) return
    lastWarning = { message: error.message, at: now() }
    const { code } = error as { code?: unknown }
    process.emitWarning(`nothing handled this failure: ${error.message}`, {
      type: 'WeftWarning',
      code: typeof code === 'string' ? code : undefined,
    })
  })
}

/** Knows whether anything waits for it. `await` calls `then` on a subclass, as `catch` and `finally` do. */
class WatchedPromise<T> extends Promise<T> {
  isWatched = false

  static override get [Symbol.species](): PromiseConstructor {
    return Promise
  }

  // biome-ignore lint/suspicious/noThenProperty: it is a promise
  override then<A = T, B = never>(
    onFulfilled?: ((value: T) => A | PromiseLike<A>) | null,
    onRejected?: ((reason: unknown) => B | PromiseLike<B>) | null,
  ): Promise<A | B> {
    this.isWatched = true
    return super.then(onFulfilled, onRejected)
  }
}

export interface Deferred<T> {
  promise: Promise<T>
  resolve(value: T): void
  reject(error: unknown): void
}

export function deferred<T>(
  Kind: new (start: (resolve: (value: T) => void, reject: (error: unknown) => void) => void) => Promise<T> = Promise,
): Deferred<T> {
  const made = {} as Deferred<T>
  made.promise = new Kind((resolve, reject) => {
    made.resolve = resolve
    made.reject = reject
  })
  return made
}

/** For a send, which its caller need not await. */
export function deferredSend(): Deferred<void> {
  const { promise, resolve, reject } = deferred<void>(WatchedPromise)
  const isWatched = () => (promise as WatchedPromise<void>).isWatched
  return {
    promise,
    resolve,
    reject(error) {
      Promise.prototype.then.call(promise, undefined, nothing)
      reject(error)
      if (isWatched()) markObserved(error)
      else warnUnlessObserved(error, isWatched)
    },
  }
}

export function rejectedSend(error: unknown): Promise<void> {
  const { promise, reject } = deferredSend()
  reject(error)
  return promise
}
