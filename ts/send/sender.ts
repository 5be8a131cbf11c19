// Keeps every way of sending in call order, and holds what waits for room.

import type { Description, PoolBuffer } from '../binding'
import { sizeOf } from '../common/checks'
import { nothing, timedOut, watch } from '../common/deadline'
import { errorAt, errorOf, typeError, WeftError } from '../common/errors'
import { RESOLVED, type Settlers, sendSettlers, settlers } from '../common/promises'
import { type Place, Queue } from '../common/queue'
import type { Address, Deadline } from '../common/types'
import { regionOf } from '../memory/region'
import type { Driver } from '../runtime/driver'
import { Hold } from '../runtime/keep-alive'
import type { Status } from '../runtime/status'
import { Acquirers } from './buffer-waiters'
import { Lane } from './page-writer'

/** How the addon treats bytes that the pool has no room for. See `Spill` in `sending.rs`. */
const SPILL_SOME = 0
const SPILL_ALL = 1
const SPILL_ALWAYS = 2
const NO_ROOM = -1
const MOST_WAITING = 2 ** 22
/** A peer that keeps up never slows `trySend`, so after this much in one pass it says no once, and timers can fire. */
const BYTES_IN_A_PASS = 32 << 20
const CALLS_PER_CHECK = 16

/** A call that takes its place in the order of sends. */
interface Step {
  settlers: Settlers<void>
  /** Returns whether its turn is over. */
  attempt(): boolean
  /** What it adds to `queuedBytes`. */
  bytes: number
  key?: number
  /** Part of it has left, so it can no longer be withdrawn. */
  hasBegun?: boolean
  /** A flush or an end: no message is lost if it fails. */
  isMark?: boolean
  /** Runs when it leaves the queue, whichever way. */
  done: () => void
}

/** A call whose turn is over, and which waits for a counter. */
interface Awaited {
  step: Step
  count: number
}

export class Sender {
  readonly lane: Lane
  queuedBytes = 0
  /** Set once a send has been turned down for good. Later ones get the same error, so that none overtakes it. */
  refusal: Error | undefined
  /** Set once this end has said that it sends no more. */
  closedWith: Error | undefined
  readonly pendingKeys: number[] = []
  readonly #driver: Driver
  readonly #id: number
  readonly #address: Address
  readonly #destroy: (reason: Error) => void
  readonly #hold: Hold
  readonly #steps = new Queue<Step>()
  readonly #loans = new Queue<Awaited>()
  readonly #flushes = new Queue<Awaited>()
  readonly #acquirers: Acquirers
  #queuedBuffers = 0
  #pass = -1
  #callsInPass = 0
  #sentAtPass: number | undefined

  constructor(driver: Driver, id: number, description: Description, destroy: (reason: Error) => void) {
    this.#driver = driver
    this.#id = id
    this.#address = description.remoteAddress
    this.#destroy = destroy
    this.#hold = new Hold(driver)
    this.#acquirers = new Acquirers(driver, id, this.#address)
    this.lane = new Lane(driver, id, description)
  }

  #checkOpen(): void {
    const error = this.refusal ?? this.closedWith
    if (error) throw error
  }

  /** Returns how many bytes were taken, or NO_ROOM. */
  #offer(data: Uint8Array | Uint8Array[], tag: number, spill: number, taken = NO_ROOM): number {
    try {
      if (!Array.isArray(data) && taken === NO_ROOM) return this.#driver.hot.send(this.#id, data, tag, spill)
      return this.#driver.core.sendParts(this.#id, Array.isArray(data) ? data : [data], tag, spill, taken)
    } finally {
      this.#driver.poke()
    }
  }

  trySend(data: Uint8Array | Uint8Array[], tag: number): boolean {
    this.#checkOpen()
    return this.#steps.size === 0 && !this.#hasHoggedPass() && this.#offer(data, tag, SPILL_ALL) !== NO_ROOM
  }

  #hasHoggedPass(): boolean {
    if (this.#pass !== this.#driver.passes) {
      this.#pass = this.#driver.passes
      this.#callsInPass = 0
      this.#sentAtPass = undefined
    }
    if (++this.#callsInPass % CALLS_PER_CHECK !== 0) return false
    const { bytesSent } = this.#driver.core.stats(this.#id)
    this.#sentAtPass ??= bytesSent
    if (!this.#driver.isOverdue() || bytesSent - this.#sentAtPass < BYTES_IN_A_PASS) return false
    this.#sentAtPass = bytesSent
    return true
  }

  send(data: Uint8Array | Uint8Array[], tag: number, deadline: Deadline): Promise<void> {
    this.#checkOpen()
    deadline.signal?.throwIfAborted()
    const size = sizeOf(data)
    let taken = this.#steps.size === 0 ? this.#offer(data, tag, SPILL_SOME) : NO_ROOM
    if (taken === size)
      return this.#driver.isOverdue() ? new Promise<void>((resolve) => this.#driver.soon(resolve)) : RESOLVED
    const attempt = () => {
      if (sizeOf(data) !== size) {
        const error = typeError('the data was detached or resized while its send was waiting')
        if (!step.hasBegun) throw error
        this.#destroy(error)
        return false
      }
      // A lent buffer that waits behind this send may be the last of its pool.
      if (taken === NO_ROOM && this.#packs(data, tag)) taken = size
      else taken = this.#offer(data, tag, this.#queuedBuffers > 0 ? SPILL_ALWAYS : SPILL_SOME, taken)
      step.hasBegun = taken !== NO_ROOM
      if (taken === size) step.settlers.resolve()
      return taken === size
    }
    const step: Step = { settlers: sendSettlers(), attempt, bytes: size, hasBegun: taken !== NO_ROOM, done: nothing }
    return this.#enqueue(step, deadline).value.settlers.promise
  }

  #packs(data: Uint8Array | Uint8Array[], tag: number): boolean {
    if (Array.isArray(data) || tag >>> 0 !== tag) return false
    this.lane.setOpen(true)
    const isPacked = this.lane.write(data, tag)
    this.lane.setOpen(false)
    return isPacked
  }

  sendZeroCopy(parts: Uint8Array[], tag: number, key: number | undefined): Promise<void> {
    const size = sizeOf(parts)
    return this.#lend(key, nothing, () => {
      if (sizeOf(parts) !== size) throw typeError('the data was detached or resized while its send was waiting')
      return this.#driver.core.sendLent(
        this.#id,
        parts.map((part) => regionOf(part)?.memory),
        parts,
        tag,
      )
    })
  }

  sendBuffer(buffer: PoolBuffer, byteLength: number, tag: number): Promise<void> {
    this.#queuedBuffers++
    const done = () => {
      this.#queuedBuffers--
      this.releaseBuffer(buffer)
    }
    const sent = this.#lend(undefined, done, () => this.#driver.core.sendBuffer(this.#id, buffer, byteLength, tag))
    this.pump()
    return sent
  }

  #lend(key: number | undefined, done: () => void, offer: () => number | null): Promise<void> {
    const attempt = () => {
      const count = offer()
      if (count !== null) this.#loans.push({ step, count })
      return count !== null
    }
    const step: Step = { settlers: sendSettlers(), attempt, bytes: 0, key, done }
    const error = this.refusal ?? this.closedWith
    if (!error) return this.#start(step).value.settlers.promise
    done()
    throw error
  }

  /** Resolves when the peer has everything that was sent before this call. */
  flush(deadline: Deadline): Promise<void> {
    deadline.signal?.throwIfAborted()
    let place: Place<Awaited> | undefined
    const attempt = () => {
      place = this.#flushes.push({ step, count: this.#driver.core.flush(this.#id) })
      return true
    }
    const step: Step = { settlers: settlers(), attempt, bytes: 0, isMark: true, done: nothing }
    const queued = this.#start(step)
    const expire = (reason: unknown) => {
      this.#leave(queued)
      this.#flushes.remove(place)
      step.settlers.reject(reason)
      this.#updateHold()
    }
    if (deadline.timeoutMs === 0 && (!place || place.isQueued)) expire(timedOut(this.#address, 'flush', 0))
    return step.settlers.promise.finally(watch(deadline, this.#address, 'flush', expire))
  }

  /** Sends nothing after what has been asked for so far. */
  end(): void {
    if (this.closedWith) return
    this.closedWith = errorAt(this.#address, 'ERR_CLOSED', 'the connection is closed for sending')
    const attempt = () => {
      this.#driver.core.end(this.#id)
      return true
    }
    this.#start({
      settlers: { promise: RESOLVED, resolve: nothing, reject: nothing },
      attempt,
      bytes: 0,
      isMark: true,
      done: nothing,
    })
  }

  #start(step: Step): Place<Step> {
    const isNext = this.#steps.size === 0
    const place = this.#enqueue(step, {})
    if (isNext) this.pump()
    return place
  }

  #enqueue(step: Step, deadline: Deadline): Place<Step> {
    if (this.#steps.size >= MOST_WAITING && !step.isMark) {
      this.refusal = errorAt(this.#address, 'ENOMEM', `${MOST_WAITING} sends are waiting for room; await some of them`)
      step.done()
      throw this.refusal
    }
    const place = this.#steps.push(step)
    this.queuedBytes += step.bytes
    this.lane.setOpen(false)
    this.#hold.set(true)
    const withdraw = (reason: unknown) => {
      if (step.hasBegun) return
      const wasNext = place === this.#steps.first
      this.#leave(place)
      step.settlers.reject(reason)
      if (wasNext) this.#driver.core.withdraw(this.#id)
      this.pump()
    }
    if (deadline.timeoutMs === 0) withdraw(timedOut(this.#address, 'send', 0))
    else if (deadline.signal || deadline.timeoutMs) step.done = watch(deadline, this.#address, 'send', withdraw)
    return place
  }

  #leave(place: Place<Step>): void {
    if (!place.isQueued) return
    this.#steps.remove(place)
    this.queuedBytes -= place.value.bytes
    place.value.done()
  }

  /** Gives each waiting call its turn, as far as there is room. */
  pump(): void {
    for (let place = this.#steps.first; place; place = this.#steps.first) {
      try {
        if (!place.value.attempt()) break
      } catch (error) {
        if (!this.#handleRefusal(place.value, error)) break
      }
      this.#leave(place)
    }
    this.#acquirers.serve()
    this.lane.setOpen(this.#steps.size === 0 && !this.refusal && !this.closedWith)
    if (this.#loans.size + this.#flushes.size > 0) this.handleStatus(this.#driver.status(this.#id))
    this.#updateHold()
    this.#driver.poke()
  }

  /** Returns false if the connection has failed. Then the step waits for the close, which rejects all in order. */
  #handleRefusal(step: Step, error: unknown): boolean {
    const code = error instanceof WeftError ? error.code : undefined
    if (code === 'ERR_CLOSED') {
      this.refusal ??= error as Error
      if (step.key !== undefined) this.pendingKeys.push(step.key)
    } else if (this.#driver.core.failure(this.#id)) {
      return false
    }
    step.settlers.reject(code === 'ERR_CLOSED' ? this.refusal : error)
    return true
  }

  handleStatus({ loansReturned, acknowledged }: Status): void {
    while (this.#loans.first && this.#loans.first.value.count <= loansReturned) {
      const { resolve } = (this.#loans.shift() as Awaited).step.settlers
      // tcp can complete a send inside the call, and a loop of such sends would never yield.
      if (this.#driver.isOverdue()) this.#driver.soon(resolve)
      else resolve()
    }
    while (this.#flushes.first && this.#flushes.first.value.count <= acknowledged) {
      const { resolve, reject } = (this.#flushes.shift() as Awaited).step.settlers
      const refusal = this.findRefusal()
      if (refusal) reject(refusal)
      else resolve()
    }
    this.#updateHold()
  }

  /** The error, if a message has been turned down for good. */
  findRefusal(): Error | undefined {
    const refusal = this.refusal ? undefined : this.#driver.core.refusal(this.#id)
    if (refusal) this.refusal = errorOf(refusal)
    return this.refusal
  }

  #updateHold(): void {
    this.#hold.set(this.#steps.size + this.#loans.size + this.#flushes.size > 0)
  }

  acquire(deadline: Deadline): Promise<PoolBuffer> {
    this.#checkOpen()
    return this.#acquirers.wait(deadline)
  }

  releaseBuffer(buffer: PoolBuffer): void {
    buffer.release()
    // The engine cannot see a buffer come back by itself.
    if (this.#steps.size + this.#acquirers.size > 0) this.#driver.soon(() => this.pump())
    else this.#driver.poke()
  }

  /** Whether a message is still to be sent. */
  hasUnsent(): boolean {
    for (let place = this.#steps.first; place; place = place.next) if (!place.value.isMark) return true
    return false
  }

  /** The connection has closed, and the provider has let go of every buffer. */
  close(error: Error, isClean: boolean): void {
    this.closedWith = error
    const refusedKeys = this.pendingKeys.splice(0)
    const fail = ({ key, settlers, isMark }: Step) => {
      if (key !== undefined) this.pendingKeys.push(key)
      if (isMark && isClean) settlers.resolve()
      else settlers.reject(error)
    }
    for (const { step } of this.#loans.drain()) fail(step)
    for (const key of refusedKeys) this.pendingKeys.push(key)
    for (const { step } of this.#flushes.drain()) fail(step)
    for (let place = this.#steps.first; place; place = this.#steps.first) {
      this.#leave(place)
      fail(place.value)
    }
    this.#acquirers.fail(error)
    this.lane.close()
    this.#updateHold()
  }
}
