// What one served call takes of its connection's budgets, and its waiting for them.
import type { Cancel } from '../common/timers'
import type { ReplyBudget } from './reply-budget'
import type { RequestBudget, WaitingCall } from './request-budget'

export interface AdmissionHost {
  readonly requestBudget: RequestBudget
  /** Counts the bytes of the calls whose methods have yet to start, but for those that wait for the request budget. */
  addUnreadBytes(change: number): void
}

export class Admission implements WaitingCall {
  /** The memory that the call's decoded request takes. */
  footprint = 0
  readonly #host: AdmissionHost
  readonly #methodId: number
  #replyBudget: ReplyBudget
  /** What it has added to its host's unread bytes. */
  #unreadBytes: number
  #hasClaim = false
  #leaveClaimLine: Cancel | undefined
  #leaveRequestLine: Cancel | undefined
  /** While it waits for room for its request. */
  #tryAgain: (() => void) | undefined

  /** The host has counted `frameBytes` as unread. */
  constructor(host: AdmissionHost, methodId: number, replyBudget: ReplyBudget, frameBytes: number) {
    this.#host = host
    this.#methodId = methodId
    this.#replyBudget = replyBudget
    this.#unreadBytes = frameBytes
  }

  /** Returns whether the method may start. If so, the call has a claim for its reply. */
  tryAdmit(): boolean {
    return this.#host.requestBudget.admits(this.#methodId, this) && this.tryClaim()
  }

  /** After `tryAdmit` has said no. Returns false if the call may not even wait. `tryAgain` must run no user code. */
  wait(tryAgain: () => void): boolean {
    const { requestBudget } = this.#host
    if (requestBudget.admits(this.#methodId, this)) {
      this.waitForClaim(tryAgain)
      return true
    }
    // The running calls may need the claim in order to finish.
    this.releaseClaim()
    this.#tryAgain = tryAgain
    this.#leaveRequestLine ??= requestBudget.joinLine(this.#methodId, this, this.#unreadBytes)
    this.#stopCountingAsUnread()
    return this.#leaveRequestLine !== undefined
  }

  handleRoom(): void {
    const tryAgain = this.#tryAgain
    this.#tryAgain = undefined
    tryAgain?.()
  }

  /** The method starts, and holds its request until `release`. */
  handleStart(footprint: number): void {
    this.footprint = footprint
    this.#host.requestBudget.add(this.#methodId, footprint)
    this.#stopWaiting()
  }

  tryClaim(): boolean {
    this.#hasClaim ||= this.#replyBudget.tryClaim()
    return this.#hasClaim
  }

  waitForClaim(proceed: () => void): void {
    this.#leaveClaimLine = this.#replyBudget.waitForClaim(() => {
      this.#hasClaim = true
      proceed()
    })
  }

  releaseClaim(): void {
    if (!this.#hasClaim) return
    this.#hasClaim = false
    this.#replyBudget.release()
  }

  /** An item of its stream has used its claim. */
  handleItemSent(): void {
    this.releaseClaim()
    this.#replyBudget = this.#replyBudget.forLaterItems
  }

  /** Gives everything back. Call it once. */
  release(): void {
    this.#leaveClaimLine?.()
    this.#stopWaiting()
    this.#host.requestBudget.add(this.#methodId, -this.footprint)
    this.releaseClaim()
  }

  #stopWaiting(): void {
    this.#leaveRequestLine?.()
    this.#leaveRequestLine = undefined
    this.#stopCountingAsUnread()
  }

  #stopCountingAsUnread(): void {
    if (this.#unreadBytes > 0) this.#host.addUnreadBytes(-this.#unreadBytes)
    this.#unreadBytes = 0
  }
}
