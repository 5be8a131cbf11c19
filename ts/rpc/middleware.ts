// Runs a server's middleware around one call.
//
// A reply leaves as soon as its method gives it. A failure leaves only when the outermost middleware has settled, so that middleware
// can put another error in its place.
import { nothing } from '../common/deadline'
import { typeError } from '../common/errors'
import { type Deferred, deferred, RESOLVED, warnUnlessObserved } from '../common/promises'
import type { CallContext } from './call-context'
import { FailureReason } from './wire'

/**
 * Runs around every call, outermost first. Throwing refuses the call. `next` settles when the call is over, which for a stream
 * is after its last item, and rejects with the method's error. The method, and a generator's whole body, run in the async
 * context in which `next` was called.
 *
 * If `next` rejects, the caller gets what the middleware throws, or else the method's error. If `next` resolves, the caller has
 * been sent its reply already. A throw while the method runs aborts the method's `signal`. Under `maxConcurrentCalls`, the caller
 * then hears of it when the method has stopped.
 */
export type Middleware = (context: CallContext, next: () => Promise<void>) => Promise<void>

export interface InterceptedCall {
  /** The innermost middleware has called `next`. */
  runMethod(request: unknown, context: CallContext): void
  /** The method has stopped, or will never start. */
  fail(reason: FailureReason, error: unknown): void
  /** The method still runs. */
  abort(error: unknown, reason: FailureReason): void
}

interface Failure {
  readonly reason: FailureReason
  readonly error: unknown
}

const warnOfLateThrow = (error: unknown): void => warnUnlessObserved(error, () => false)

/** A method that returns a value at once has succeeded before `next` returns. Such a call needs fewer promises, so it gets fewer. */
export class MiddlewareRun {
  readonly #call: InterceptedCall
  readonly #layers: readonly Middleware[]
  readonly #request: unknown
  readonly #context: CallContext
  hasReachedMethod = false
  /** What the innermost `next` has returned, if the call was not over by then. */
  #callOver: Deferred<void> | undefined
  #hasSucceeded = false
  #held: Failure | undefined
  #aborted: Failure | undefined
  #hasSettled = false

  constructor(call: InterceptedCall, layers: readonly Middleware[], request: unknown, context: CallContext) {
    this.#call = call
    this.#layers = layers
    this.#request = request
    this.#context = context
  }

  start(): void {
    const outermost = this.#enter(0)
    if (this.#hasSucceeded) outermost.then(undefined, warnOfLateThrow)
    else
      outermost.then(
        () => this.#handleSettled(undefined),
        (error) => this.#handleSettled({ reason: FailureReason.Threw, error }),
      )
  }

  #enter(index: number): Promise<void> {
    try {
      if (this.#held && !this.hasReachedMethod) throw this.#held.error
      if (index === this.#layers.length) return this.#enterMethod()
      const layer = this.#layers[index]
      return Promise.resolve(layer(this.#context, (argument?: unknown) => this.#next(index + 1, argument)))
    } catch (error) {
      return Promise.reject(error)
    }
  }

  #next(index: number, argument: unknown): Promise<void> {
    // Express refuses a request with `next(error)`. To run the method after that would let a stranger in.
    if (argument instanceof Error && !this.hasReachedMethod)
      this.#held ??= { reason: FailureReason.Threw, error: argument }
    const inner = this.#enter(index)
    if (this.#hasSucceeded || inner === this.#callOver?.promise) return inner
    // Inner middleware may return before the call is over, or swallow its failure.
    const over = inner.then(() => (this.#hasSucceeded ? undefined : this.#callOver?.promise))
    // A caller can make this reject while its middleware awaits something else. That must not end the process.
    over.catch(nothing)
    return over
  }

  #enterMethod(): Promise<void> {
    if (this.#aborted) throw this.#aborted.error
    if (this.hasReachedMethod) throw typeError('a middleware has called `next` twice, and a method runs only once')
    if (this.#hasSettled) throw typeError('a middleware has called `next` after it had returned')
    this.hasReachedMethod = true
    this.#call.runMethod(this.#request, this.#context)
    if (this.#hasSucceeded) return RESOLVED
    const failure = this.#held ?? this.#aborted
    this.#callOver = deferred()
    if (failure) this.#rejectNext(failure.error)
    return this.#callOver.promise
  }

  handleSuccess(): void {
    this.#hasSucceeded = true
    this.#callOver?.resolve()
  }

  handleAbort(reason: FailureReason, error: unknown): void {
    this.#aborted = { reason, error }
    this.#rejectNext(error)
  }

  /** The method has failed. Returns whether middleware is still to see that, and will call `fail` afterwards. */
  holdFailure(reason: FailureReason, error: unknown): boolean {
    if (this.#aborted) return false
    this.#held = { reason, error }
    this.#rejectNext(error)
    return !this.#hasSettled
  }

  #rejectNext(error: unknown): void {
    // As in `#next`, but only a call that fails pays for it.
    this.#callOver?.promise.catch(nothing)
    this.#callOver?.reject(error)
  }

  #handleSettled(thrown: Failure | undefined): void {
    const held = this.#held
    this.#hasSettled = true
    if (held || !this.hasReachedMethod) {
      const failure = thrown && thrown.error !== held?.error ? thrown : (held ?? thrown)
      const error = failure ? failure.error : typeError('a middleware has returned without calling `next`')
      this.#call.fail(failure?.reason ?? FailureReason.Threw, error)
    } else if (thrown && this.#hasSucceeded) {
      warnOfLateThrow(thrown.error)
    } else if (thrown) {
      this.#call.abort(thrown.error, thrown.reason)
    }
  }
}
